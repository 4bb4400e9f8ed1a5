"""Keeps small jobs from passing a large one for ever.

Once a queue's first job has waited out its patience, those behind must leave it quota. One such job at a time
also has nodes kept for it.
"""

import math
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from numafit_queues import grants
from numafit_queues.ground import Ground
from numafit_queues.ledger import Ledger
from numafit_queues.queue import First, Queue
from numafit_queues.requests import Request, Shape
from numafit_scheduler.gangs import survey, victims

# A search on a large cluster takes tenths of a second.
_LEAST_PAUSE_SECONDS = 5.0


class Blocked(Struct, frozen=True):
    """A queue's first job that may ever start, which cannot now."""

    queue: Queue
    request: Request
    has_quota: bool


class Patience:
    def __init__(self, ledger: Ledger, ground: Ground) -> None:
        self.firsts: dict[str, First] = {}
        """By queue."""
        self.due = math.inf
        """When to review, even if nothing changes."""
        self._ledger, self._ground = ledger, ground
        self._searches_from: dict[str, float] = {}
        self._hopeless: dict[Shape, tuple[float, Request]] = {}
        """Those that would not fit whichever pods ended, and until when that is believed."""

    def resume(self, queues: Iterable[Queue]) -> None:
        """From where the last leader left off."""
        self._set({queue.name: queue.status.first for queue in queues if queue.status.first})

    def is_hopeless(self, request: Request) -> bool:
        return request.shape in self._hopeless

    def presses(self, request: Request) -> bool:
        first = self.firsts.get(request.queue)
        return bool(first and first.pressing and first.uid == request.reference.uid)

    def keeps(self, request: Request) -> bool:
        return self.presses(request) and bool(self.firsts[request.queue].nodes)

    def kept(self) -> set[str]:
        return {name for first in self.firsts.values() for name in first.nodes}

    def review(self, blocked: Sequence[Blocked], now: float) -> set[str]:
        """`blocked` has the queues in their fair order. Returns those for which anything has changed."""
        has_searched = self._doubt_one(now)
        firsts = {each.queue.name: self._continued(each, now) for each in blocked}
        self._searches_from = {first.uid: self._searches_from.get(first.uid, 0) for first in firsts.values()}
        # Nodes go only to the queue that has the best claim to room, and stay with it.
        hopeful = (
            each.queue.name for each in blocked if each.has_quota and not self.is_hopeless(each.request)
        )
        keeper = next((name for name, first in firsts.items() if first.nodes), None) or next(hopeful, None)
        self.due = (
            now if has_searched else min((until for until, _ in self._hopeless.values()), default=math.inf)
        )
        for each in blocked:
            name, first = each.queue.name, firsts[each.queue.name]
            if not each.queue.patience_seconds or self.is_hopeless(each.request):
                continue
            if first.pressing and name != keeper:
                continue
            again = self._searches_from[first.uid] if first.nodes else 0
            due = max(first.since.timestamp() + each.queue.patience_seconds, again)
            if due <= now and not has_searched:
                firsts[name], has_searched = self._search(each, first, now, keeps=name == keeper), True
            self.due = min(self.due, due)
        changed = {name for name in firsts.keys() | self.firsts if firsts.get(name) != self.firsts.get(name)}
        self._set(firsts)
        return changed

    def _continued(self, blocked: Blocked, now: float) -> First:
        first, uid = self.firsts.get(blocked.queue.name), blocked.request.reference.uid
        if first is None or first.uid != uid:
            return First(uid, grants.moment(math.ceil(now)))
        if not blocked.queue.patience_seconds:
            return First(uid, first.since)
        return first if blocked.has_quota else replace(first, nodes=())

    def _search(self, blocked: Blocked, first: First, now: float, *, keeps: bool) -> First:
        later = now + max(blocked.queue.patience_seconds, _LEAST_PAUSE_SECONDS)
        if (found := self._clearance(blocked.request)) is None:
            self._hopeless[blocked.request.shape] = later, blocked.request
            return First(first.uid, first.since)
        self._searches_from[first.uid] = later
        nodes = tuple(sorted({slot.node for slot in found.plan})) if keeps else ()
        return replace(first, pressing=True, nodes=nodes)

    def _doubt_one(self, now: float) -> bool:
        """Returns whether a hopeless shape was due for another look."""
        for shape, (until, request) in self._hopeless.items():
            if until <= now:
                queue = self._ledger.queues.get(request.queue)
                if queue and request.id in self._ledger.entries and self._clearance(request) is None:
                    self._hopeless[shape] = now + max(queue.patience_seconds, _LEAST_PAUSE_SECONDS), request
                else:
                    del self._hopeless[shape]
                return True
        return False

    def _clearance(self, request: Request) -> victims.Clearance | None:
        view = survey.after_departures(self._ground.view())
        # Nobody is evicted, so only pods that end by themselves are worth waiting for.
        ending = [unit for unit in victims.passing(view, None) if not unit.pods[0].traits.restarts]
        return victims.find(self._ground.planner(request), view, ending)

    def _set(self, firsts: dict[str, First]) -> None:
        before = self.kept()
        self.firsts = firsts
        for name in before ^ self.kept():
            self._ground.node_changed(name)
