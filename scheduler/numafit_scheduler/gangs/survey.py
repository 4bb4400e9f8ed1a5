"""The cluster as a planner sees it: the cache, less pods that would go, and with some that are to come."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from functools import lru_cache

from msgspec import Struct, field
from msgspec.structs import replace

from numafit import eligibility
from numafit.demand import Demand
from numafit_scheduler import order, room
from numafit_scheduler.cache import Cache
from numafit_scheduler.index import Likeness
from numafit_scheduler.objects import PodRecord

_MANY = 1 << 30
_NOBODY: frozenset[str] = frozenset()


class _Memo(Struct):
    states: dict[tuple[str, frozenset[str]], tuple[Likeness, ...]] = {}
    free: dict[str, int] = {}


class Survey(Struct, frozen=True):
    """It holds only until the cache next changes."""

    cache: Cache
    names: Collection[str]
    """The nodes that may be used."""
    absent: Mapping[str, frozenset[str]] = {}
    """By node, the UIDs of pods that are taken to have gone."""
    guests: Mapping[str, Sequence[Demand]] = {}
    """By node, the pods for which room is kept."""
    memo: _Memo = field(default_factory=_Memo)

    def within(self, names: Collection[str]) -> "Survey":
        return replace(self, names=names)

    def without(self, pods: Iterable[PodRecord]) -> "Survey":
        gone: dict[str, set[str]] = {}
        for pod in pods:
            gone.setdefault(pod.node or "", set()).add(pod.uid)
        more = {node: self.absent.get(node, _NOBODY) | uids for node, uids in gone.items()}
        return replace(self, absent={**self.absent, **more})

    def residents(self, name: str) -> list[PodRecord]:
        book, gone = self.cache.books.get(name), self.absent.get(name, _NOBODY)
        return [pod for uid, pod in book.pods.items() if uid not in gone] if book else []

    def requested(self, name: str) -> Mapping[str, int]:
        book = self.cache.books.get(name)
        if name not in self.absent and name not in self.guests:
            return book.requested if book else {}
        sums = eligibility.summed(self.guests.get(name, ()))
        if book:
            sums.update(book.requested)
            gone = self.absent.get(name, _NOBODY) & book.pods.keys()
            sums.subtract(eligibility.summed(book.pods[uid].demand for uid in gone))
        return sums

    def states(self, name: str) -> tuple[Likeness, ...]:
        """Each state in which the kubelet may meet the next pod. Empty if the node is not known."""
        key = name, self.absent.get(name, _NOBODY)
        if key not in self.memo.states:
            self.memo.states[key] = self._states(*key)
        return self.memo.states[key]

    def _states(self, name: str, gone: frozenset[str]) -> tuple[Likeness, ...]:
        index = self.cache.index
        if name not in index.nodes:
            return ()
        book = self.cache.books[name]
        if name in self.absent:
            states = [order.without(index, book, gone)]
        else:
            states = [book.steps[0], *order.after_departures(index, book)]
        claims = [claim.demand for uid, claim in (book.in_flight | book.reserved).items() if uid not in gone]
        for demand in (*claims, *self.guests.get(name, ())):
            states = [index.after(state, demand) for state in states]
        return tuple(dict.fromkeys(states))

    def ceilings(self, demand: Demand, names: Iterable[str]) -> dict[str, int]:
        """For each node that may take any, the most such pods that plain counts allow."""
        nodes, facts = self.cache.index.nodes, self.cache.facts
        wanted = [pair for pair in (*demand.requests, (eligibility.PODS, 1)) if pair[1]]
        aligned, found = demand.may_need_alignment, {}
        for name in names:
            most = _MANY
            if aligned:
                if (likeness := nodes.get(name)) is None:
                    continue
                # What a node is like without some pods is costly to find, and its sums are a bound too.
                if name not in self.absent and not (most := _ceiling(likeness.room, demand)):
                    continue
            allocatable, requested = facts[name].allocatable, self.requested(name)
            for resource, amount in wanted:
                if (fit := (allocatable.get(resource, 0) - requested.get(resource, 0)) // amount) < most:
                    most = fit
            if most > 0:
                found[name] = most
        return found

    def free(self, resource: str) -> int:
        """In all nodes that are not cordoned, whether or not they may be used."""
        facts = self.cache.facts
        plain = replace(self, absent={})

        def on(view: Survey, names: Iterable[str]) -> int:
            open_ones = (name for name in names if eligibility.CORDON not in facts[name].taints)
            return sum(
                max(facts[name].allocatable.get(resource, 0) - view.requested(name).get(resource, 0), 0)
                for name in open_ones
            )

        if resource not in self.memo.free:
            self.memo.free[resource] = on(plain, facts)
        changed = self.absent.keys() & facts.keys()
        return self.memo.free[resource] + on(self, changed) - on(plain, changed)


def of(
    cache: Cache, closed: Set[str] = _NOBODY, guests: Mapping[str, Sequence[Demand]] | None = None
) -> Survey:
    return Survey(cache, cache.facts.keys() - closed if closed else cache.facts.keys(), {}, guests or {})


def after_departures(view: Survey) -> Survey:
    """Once the pods that are on their way out have gone."""
    absent = {}
    for name, book in view.cache.books.items():
        leaving = {uid for uid, pod in book.pods.items() if pod.terminating}.union(order.leavers(book))
        if leaving:
            absent[name] = frozenset(leaving)
    return replace(view, absent=absent)


@lru_cache(maxsize=16384)
def _ceiling(before: room.Room, demand: Demand) -> int:
    wanted = room.need(before.hardware, demand)
    if not room.allows(before, wanted):
        return 0
    if not (any(wanted.total) and before.hardware.kind.regular):
        return _MANY
    zones = before.free if wanted.total in wanted.in_one_zone else [map(sum, zip(*before.free, strict=True))]
    return sum(
        min(have // want for have, want in zip(zone, wanted.total, strict=True) if want) for zone in zones
    )
