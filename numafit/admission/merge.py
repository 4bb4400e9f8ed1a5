"""The topology manager's merge: the same winner as from the product of all hints, without forming it."""

from collections.abc import Sequence

from numafit.admission import masks
from numafit.admission.hints import Hints, meets, narrowest, order, viability
from numafit.admission.masks import Distances, Search


def single_zone(lists: Sequence[Hints], everywhere: int, distances: Distances | None) -> int:
    """The best mask of one zone that all lists allow, or 0. Such a mask is always preferred."""
    best = 0
    for bit in masks.bits(everywhere):
        for hints in lists:
            if not hints.allows(bit):
                break
        else:
            if distances is None:
                return bit
            if not best or distances.within(bit) < distances.within(best):
                best = bit
    return best


def preferred(search: Search, lists: Sequence[Hints], everywhere: int, distances: Distances | None) -> int:
    """The best mask that every list prefers, or 0."""
    if any(hints.is_empty() for hints in lists):
        return 0
    fixed = {hints.width(search) for hints in lists if hints.has_one_width}
    if len(fixed) > 1:
        return 0
    universe = everywhere
    for hints in lists:
        universe &= hints.universe
    enough = viability(need for hints in lists for need in hints.needs)

    def viable(chosen: int, offered: int, left: int) -> bool:
        return enough(chosen, offered, left) and (left > 0 or all(h.prefers(search, chosen) for h in lists))

    found = [
        mask
        for hints in lists
        for mask in hints.extra
        if all(other.prefers(search, mask) and other.allows(mask) for other in lists)
    ]
    for width in fixed or range(1, universe.bit_count() + 1):
        if mask := search.best(universe, width, viable, distances):
            found.append(mask)
            break
    return min(found, key=lambda mask: order(mask, distances), default=0)


def best_effort(search: Search, lists: Sequence[Hints], everywhere: int, distances: Distances | None) -> int:
    """The winner when no mask is preferred: an intersection of one hint from each list."""
    lists = [hints for hints in lists if not hints.is_empty()]
    if not lists:
        return everywhere
    target = max(hints.narrowest(search).bit_count() for hints in lists)

    def rank(width: int) -> tuple[bool, int]:
        return width > target, abs(width - target)

    found: list[int] = []
    for universe, yielding in _combinations(lists, everywhere):
        intersections = _Intersections(search, universe, yielding)
        # Any zone of the universe can be added to an intersection, so the first width with one is best.
        for width in range(
            max(min(target, universe.bit_count()), intersections.fewest), universe.bit_count() + 1
        ):
            if any(rank(mask.bit_count()) < rank(width) for mask in found):
                break
            if mask := search.best(universe, width, intersections.viable, distances):
                found.append(mask)
                break
    return min(found, key=lambda mask: (rank(mask.bit_count()), order(mask, distances)), default=everywhere)


def _combinations(lists: Sequence[Hints], everywhere: int) -> list[tuple[int, tuple[Hints, ...]]]:
    """Each copy of a list gives either one of its extra masks or a mask by its rule.

    For each way of deciding that: the zones left in common, and the lists that may yet give up some of them.
    """
    ways: dict[tuple[int, tuple[Hints, ...]], None] = {(everywhere, ()): None}
    for hints in lists:
        choices: list[tuple[int, tuple[Hints, ...]]] = [(mask, ()) for mask in hints.extra]
        if meets(hints.needs, hints.universe):
            choices.append((hints.universe, (hints,)))
        for _ in hints.requests:
            ways = {
                (universe & mask, yielding + more): None
                for universe, yielding in ways
                for mask, more in choices
                if universe & mask
            }
    return list(ways)


class _Intersections:
    """A mask is an intersection if each zone outside it can be left out of some list's hint."""

    def __init__(self, search: Search, universe: int, lists: Sequence[Hints]) -> None:
        self._search, self._lists = search, lists
        self._known: dict[int, bool] = {}
        self._allowed: dict[tuple[Hints, int], bool] = {}
        # A zone that gives some list nothing is left out of that one at no cost.
        self._contested = universe
        for hints in lists:
            useful = 0
            for _, _, sources in hints.needs:
                for where, size in sources:
                    useful |= where if size else 0
            self._contested &= useful
        self.fewest = 1
        if universe.bit_count() > 1:
            spare = sum((h.universe & ~narrowest(search, h.needs, h.universe)).bit_count() for h in lists)
            self.fewest = max(1, universe.bit_count() - spare)

    def viable(self, chosen: int, offered: int, left: int) -> bool:
        outside = self._contested & ~(chosen | offered if left else chosen)
        if outside not in self._known:
            self._known[outside] = self._leave_out(masks.bits(outside), [h.universe for h in self._lists])
        return self._known[outside]

    def _leave_out(self, zones: Sequence[int], picks: list[int]) -> bool:
        if not zones:
            return True
        if not self._search.step():
            return False
        # Copies of a list are interchangeable while their picks are equal.
        for (hints, pick), index in {
            pair: i for i, pair in enumerate(zip(self._lists, picks, strict=True))
        }.items():
            smaller = pick & ~zones[0]
            if (allowed := self._allowed.get((hints, smaller))) is None:
                allowed = self._allowed[hints, smaller] = meets(hints.needs, smaller)
            if allowed and self._leave_out(zones[1:], [*picks[:index], smaller, *picks[index + 1 :]]):
                return True
        return False
