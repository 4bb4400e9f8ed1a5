"""Why a merge has no preferred result, in words for a pod's events."""

from collections.abc import Sequence

from numafit.admission import masks, merge, wording
from numafit.admission.hints import Hints, Need, amount, meets
from numafit.admission.masks import Search
from numafit.admission.rules import SINGLE_NUMA_NODE
from numafit.admission.verdict import TOPOLOGY_ERROR, Refused
from numafit.admission.wording import richest, size, wants, zones_counted, zones_named
from numafit.node import Zone, is_memory

_Blame = tuple[str, str]
"""The resource and the problem."""


def explain(
    search: Search, lists: Sequence[Hints], zones: Sequence[Zone], policy: str, *, empty: bool = False
) -> Refused:
    """`empty` says that the hints are those of the node with no pods, so that free is all there is."""
    case = _Case(search, lists, zones, policy == SINGLE_NUMA_NODE, empty)
    return Refused(TOPOLOGY_ERROR, *(case.shortage() or case.unequal_widths() or case.no_common_zones()))


class _Case:
    def __init__(
        self, search: Search, lists: Sequence[Hints], zones: Sequence[Zone], one_zone: bool, empty: bool
    ) -> None:
        self._search, self._lists, self._zones = search, lists, zones
        self._one_zone, self._empty = one_zone, empty
        self._everywhere = sum([1 << zone.id for zone in zones])

    def _width(self, hints: Hints) -> int:
        return 1 if self._one_zone else hints.width(self._search)

    def _merged(self, lists: Sequence[Hints]) -> int:
        mask = merge.single_zone(lists, self._everywhere, None)
        return (
            mask if mask or self._one_zone else merge.preferred(self._search, lists, self._everywhere, None)
        )

    def _most(self, name: str, free: int) -> str:
        return f"the most {'there can be' if self._empty else 'free'} is {size(name, free)}"

    def shortage(self) -> _Blame | None:
        """A manager that has no preferred hint even by itself."""
        for hints in self._lists:
            if self._merged([hints]):
                continue
            width = self._width(hints)
            for name, wanted, sources in hints.requests:
                if (free := amount(sources, richest(sources, self._everywhere, width))) < wanted:
                    return name, f"{wants(name, wanted)} in {zones_counted(width)}, {self._most(name, free)}"
            if is_memory(hints.needs[0][0]):
                return wording.memory_groups(hints, self._zones, 0, width)
            if hints.ties:
                return self._tied(hints, hints.needs[0])
        return None

    def _tied(self, tied: Hints, need: Need) -> _Blame:
        name, wanted, sources = need
        mask, width = 0, self._width(tied)
        for tie in tied.ties:
            mask |= tie & self._everywhere
        if mask.bit_count() > width:
            cause = f"an init container's {tied.needs[0][0]} ties the pod to {zones_named(mask)}"
            return name, f"{wants(name, wanted)} in {zones_counted(width)}, but {cause}"
        free = amount(sources, richest(sources, self._everywhere, width, mask))
        cause = f"an init container ties the pod to {zones_named(mask)}"
        return name, f"{wants(name, wanted)}, but {cause}, where the most free is {size(name, free)}"

    def unequal_widths(self) -> _Blame | None:
        by_width = sorted((hints for hints in self._lists if hints.has_one_width), key=self._width)
        if not by_width or self._width(by_width[0]) == self._width(by_width[-1]):
            return None
        narrow, wide = by_width[0], by_width[-1]
        name, wanted, _ = narrow.requests[-1]
        return name, (
            f"{wants(name, wanted)}, which fits {zones_counted(self._width(narrow))}, but {_asked(wide)} "
            f"needs {self._width(wide)}; the restricted policy admits only equal numbers of zones"
        )

    def no_common_zones(self) -> _Blame:
        """Blames the first list that cannot join those before it."""
        lists = sorted(self._lists, key=lambda hints: not hints.ties)
        count = next((n for n in range(1, len(lists)) if not self._merged(lists[:n])), len(lists))
        *others, blamed = lists[:count]
        for other in list(others):
            if len(others) > 1 and not self._merged([*(h for h in others if h is not other), blamed]):
                others.remove(other)
        width = self._width(blamed)
        if others and width == 1 and all(self._width(hints) == 1 for hints in others):
            room = [bit for bit in masks.bits(self._everywhere) if all(h.allows(bit) for h in others)]
            if blame := self._beside(blamed, others, room):
                return blame
        name, wanted, _ = blamed.requests[-1]
        beside = f" with {' and '.join(map(_asked, others))}" if others else ""
        tied = ", given what an init container holds" if any(h.ties for h in (*others, blamed)) else ""
        return name, f"{wants(name, wanted)} in {zones_counted(width)}{beside}; no such zones have room{tied}"

    def _beside(self, blamed: Hints, others: Sequence[Hints], room: Sequence[int]) -> _Blame | None:
        for need in blamed.requests:
            name, wanted, sources = need
            if (free := max((amount(sources, bit) for bit in room), default=wanted)) < wanted:
                if others[0].ties and len(room) == 1 and others[0].ties == (room[0],):
                    return self._tied(others[0], need)
                beside = " and ".join(map(_asked, others))
                where = f"in one NUMA zone with {beside}; where that fits"
                return name, f"{wants(name, wanted)} {where}, {self._most(name, free)}"
        if is_memory(blamed.needs[0][0]) and (enough := [bit for bit in room if meets(blamed.needs, bit)]):
            return wording.memory_groups(blamed, self._zones, enough[0], 1)
        return None


def _asked(hints: Hints) -> str:
    return " and ".join(f"{size(name, wanted, round_up=True)} {name}" for name, wanted, _ in hints.requests)
