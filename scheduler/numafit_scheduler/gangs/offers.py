"""The nodes that kube-scheduler last offered to each sort of member. They carry all that only it can see."""

import sys
from collections.abc import Hashable, Iterable, Sequence

from numafit import memo
from numafit_scheduler.gangs import kinds
from numafit_scheduler.gangs.group import Group
from numafit_scheduler.objects import PodRecord


@memo.passing(maxsize=64)
def shared(names: frozenset[str]) -> frozenset[str]:
    """Thousands of waiting pods may each be offered the same thousands of names."""
    return frozenset(map(sys.intern, names))


class Offers:
    """Of one group."""

    def __init__(self) -> None:
        self._offers: dict[Hashable, tuple[frozenset[str], float]] = {}

    def note(self, group: Group, pod: PodRecord, names: Iterable[str], now: float) -> None:
        self._offers[kinds.likeness(group, pod)] = shared(frozenset(names)), now

    def of(self, group: Group, pod: PodRecord) -> frozenset[str] | None:
        found = self._offers.get(kinds.likeness(group, pod))
        return found[0] if found else None

    def lacking(self, group: Group, pods: Sequence[PodRecord], since: float) -> list[PodRecord]:
        """One pod of each sort that has had no offer since then."""
        firsts: dict[Hashable, PodRecord] = {}
        for pod in pods:
            firsts.setdefault(kinds.likeness(group, pod), pod)
        return [pod for key, pod in firsts.items() if key not in self._offers or self._offers[key][1] < since]
