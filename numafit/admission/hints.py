"""A manager's hints, held as the rule that makes them rather than as a list of masks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate

from numafit.admission import masks
from numafit.admission.masks import Distances, Search, Viable

Sources = tuple[tuple[int, int], ...]
"""Pairs of a mask and an amount, which counts towards every mask that touches that one."""
Need = tuple[str, int, Sources]
"""A resource, the amount wanted, and where there is some."""


def amount(sources: Sources, mask: int) -> int:
    total = 0
    for where, size in sources:
        if where & mask:
            total += size
    return total


def meets(needs: Iterable[Need], mask: int) -> bool:
    for _, wanted, sources in needs:
        for where, size in sources:
            if where & mask:
                wanted -= size
        if wanted > 0:
            return False
    return True


def viability(needs: Iterable[Need]) -> Viable:
    """Rules a partial mask out if even the richest zones on offer would leave some need unmet."""
    tables: list[tuple[int, Sources, dict[int, list[int]]]] = [(n[1], n[2], {}) for n in needs]

    def viable(chosen: int, offered: int, left: int) -> bool:
        for wanted, sources, richest in tables:
            if (short := wanted - amount(sources, chosen)) > 0:
                if not left:
                    return False
                if offered not in richest:
                    richest[offered] = _richest(sources, offered)
                if short > richest[offered][left - 1]:
                    return False
        return True

    return viable


def _richest(sources: Sources, offered: int) -> list[int]:
    gains = dict.fromkeys(masks.bits(offered), 0)
    for where, size in sources:
        for bit in masks.bits(where & offered):
            gains[bit] += size
    total = amount(sources, offered)
    return [min(most, total) for most in accumulate(sorted(gains.values(), reverse=True))]


def narrowest(search: Search, needs: tuple[Need, ...], universe: int, containing: int = 0) -> int:
    """The first mask, by width and then value, that meets the needs. 0 if there is none."""
    if not meets(needs, universe):
        return 0
    if containing and meets(needs, containing):
        return containing
    viable, others = viability(needs), universe & ~containing
    for width in range(1, others.bit_count()):
        if found := search.best(
            others, width, lambda mask, rest, left: viable(mask | containing, rest, left)
        ):
            return found | containing
    return universe


@lru_cache(maxsize=4096)
def _minimum_width(capacity: tuple[Need, ...], universe: int) -> tuple[int, bool]:
    search = Search(universe.bit_count())
    return (narrowest(search, capacity, universe) or universe).bit_count(), search.gave_up


class Hints(ABC):
    """The masks within `universe` that meet the `needs`, and those in `extra`."""

    __slots__ = ("_width", "extra", "needs", "ties", "universe")

    def __init__(
        self, universe: int, needs: tuple[Need, ...], ties: Iterable[int] = (), extra: tuple[int, ...] = ()
    ) -> None:
        """`ties` are the masks of what init containers left, each of which a hint has to touch."""
        self.universe = universe
        self.ties = tuple(ties)
        self.needs = (*needs, *(("", 1, ((tie, 1),)) for tie in self.ties)) if self.ties else needs
        self.extra = extra
        self._width = 0

    @abstractmethod
    def capacity(self) -> tuple[tuple[Need, ...], int]:
        """The needs against all that the machine has, and the zones that the manager considers."""

    @property
    def requests(self) -> tuple[Need, ...]:
        """The needs that are not ties. The kubelet merges one copy of the hints for each."""
        return self.needs[: len(self.needs) - len(self.ties)]

    @property
    def has_one_width(self) -> bool:
        """Whether all its preferred masks have the minimum width."""
        return True

    def width(self, search: Search) -> int:
        """The minimum width: the fewest zones that could hold the request on an empty machine."""
        if not self._width:
            self._width, gave_up = _minimum_width(*self.capacity())
            search.gave_up |= gave_up
        return self._width

    def prefers(self, search: Search, mask: int) -> bool:
        return mask.bit_count() == self.width(search)

    def allows(self, mask: int) -> bool:
        if mask & ~self.universe:
            return mask in self.extra
        return meets(self.needs, mask)

    def is_empty(self) -> bool:
        return not self.extra and not (self.universe and meets(self.needs, self.universe))

    def narrowest(self, search: Search, containing: int = 0) -> int:
        """The first hint, by width and then value, that contains a mask. 0 if there is none."""
        found = [mask for mask in self.extra if not containing & ~mask]
        if not containing & ~self.universe and (
            mask := narrowest(search, self.needs, self.universe, containing)
        ):
            found.append(mask)
        return min(found, key=order, default=0)


def order(mask: int, distances: Distances | None = None) -> tuple[int, int, int]:
    """The kubelet's order of masks, best first."""
    return mask.bit_count(), distances.within(mask) if distances else 0, mask
