"""The nodes that kube-scheduler last offered to each sort of member. They carry all that only it can see."""

from collections.abc import Hashable, Iterable, Sequence

from numafit_scheduler.gangs import kinds
from numafit_scheduler.gangs.group import Group
from numafit_scheduler.objects import PodRecord


class Offers:
    """Of one group."""

    def __init__(self) -> None:
        self._offers: dict[Hashable, tuple[frozenset[str], float]] = {}
        self._latest: frozenset[str] = frozenset()

    def note(self, group: Group, pod: PodRecord, names: Iterable[str], now: float) -> None:
        # Members with volumes of their own each have an offer, mostly of the same thousands of names.
        if (offered := frozenset(names)) != self._latest:
            self._latest = offered
        self._offers[kinds.likeness(group, pod)] = self._latest, now

    def of(self, group: Group, pod: PodRecord) -> frozenset[str] | None:
        found = self._offers.get(kinds.likeness(group, pod))
        return found[0] if found else None

    def lacking(self, group: Group, pods: Sequence[PodRecord], since: float) -> list[PodRecord]:
        """One pod of each sort that has had no offer since then."""
        firsts: dict[Hashable, PodRecord] = {}
        for pod in pods:
            firsts.setdefault(kinds.likeness(group, pod), pod)
        return [pod for key, pod in firsts.items() if key not in self._offers or self._offers[key][1] < since]
