"""The controller's loop. It sleeps until something changes: a lack of room is never polled."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable

from numafit.kube.client import Client
from numafit_queues import metrics
from numafit_queues.clerk import Clerk
from numafit_queues.ledger import Phase
from numafit_queues.repairs import Repairs
from numafit_queues.reporter import Reporter
from numafit_queues.round import Round
from numafit_queues.runner import Runner
from numafit_queues.settings import Rules
from numafit_queues.sources import Sources
from numafit_queues.world import World

log = logging.getLogger(__name__)

# After this much planning, the watches and the writes get their turn.
_STRETCH_SECONDS = 0.05
# More would only wait for the API server, and go stale meanwhile.
_MOST_UNWRITTEN = 32


class Controller:
    """`problem()` says why it may not act, apart from its own watches."""

    def __init__(
        self,
        rules: Rules,
        api: Client,
        counters: metrics.Counters,
        problem: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._news = asyncio.Event()
        self._other_problem = problem
        self.world = world = World(rules, self._news.set)
        self.sources = Sources(api, world, self._news.set)
        self._clerk = Clerk(api, self.problem)
        self._repairs = Repairs(world)
        self.runner = Runner(world, self.sources, self._clerk, self._repairs, counters)
        self._reporter = Reporter(world, self.sources, self._clerk, self._repairs, self.problem)
        self._is_new = self._is_behind = True
        self._is_stopping = False
        self._roomless: set[str] = set()
        self._searches_from = 0.0
        self._stands = (0, 0), -math.inf
        """The serials on which the last whole round began, and until when its outcome holds for those."""

    def problem(self) -> str | None:
        return self.sources.problem() or self._other_problem()

    def stand_down(self) -> None:
        self.runner.stand_down()
        self._is_new = True

    def wake(self) -> None:
        self._news.set()

    async def drain(self, seconds: float) -> bool:
        """Begins no further step. Returns whether those under way have ended."""
        self._is_stopping = True
        tasks = list(self.runner.tasks.values())
        return not (tasks and (await asyncio.wait(tasks, timeout=seconds))[1])

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for part in (self.sources.follow(), self._reporter.run(), self._clerk.run(), self._decide()):
                tasks.create_task(part)

    async def _decide(self) -> None:
        while True:
            self._news.clear()
            began = time.monotonic()
            # A standby stays current too, so that it takes over at once.
            touched = self.world.ledger.settle()
            if self.problem() or self._is_stopping:
                # A kind that turns out not to exist ends a problem with no event.
                self._is_behind, due = True, time.time() + 0.5
            else:
                due = self._safely(touched)
            # Changes come in bursts, and one pass serves them all.
            await asyncio.sleep(min(time.monotonic() - began, _STRETCH_SECONDS))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if due == math.inf else max(due - time.time(), 0)):
                    await self._news.wait()

    def _safely(self, touched: set[str]) -> float:
        try:
            return self._pass(touched, time.time())
        # Jobs that are starting still need their timeouts.
        except Exception:
            log.exception("a pass failed")
            self._is_behind = True
            return time.time() + 5

    def _pass(self, touched: set[str], now: float) -> float:
        """Returns when the next is due, if nothing changes."""
        world, ledger = self.world, self.world.ledger
        if self._is_new:
            world.patience.resume(ledger.queues.values())
        if self._is_new or self._is_behind:
            touched |= ledger.jobs.keys() | ledger.bookings.keys() | ledger.grants.keys()
            ledger.changed_queues |= ledger.queues.keys() | ledger.lines.keys()
        self._is_new = self._is_behind = False
        touched |= self._repair(now)
        for id_ in touched:
            self.runner.attend(id_, now)
            # Its rest or back-off may be over.
            if (entry := ledger.entries.get(id_)) and entry.phase is Phase.WAITING:
                self._stands = (0, 0), -math.inf
        due = self._round(now) if ledger.lines or world.patience.firsts else math.inf
        self._reporter.wake()
        return due

    def _repair(self, now: float) -> set[str]:
        ledger, changed = self.world.ledger, self._repairs.check()
        if self._repairs.broken:
            self.world.precedence.update(now)
        for booking in self._repairs.due():
            is_free = not (
                booking.id in self.runner.tasks or booking.id in ledger.grants or booking.is_deleted
            )
            if is_free and not booking.status.within and (grant := self._repairs.move(booking, now)):
                ledger.assume(grant)
                # One move may mend the node for the others.
                break
        ledger.changed_queues.update(each.queue for id_ in changed if (each := ledger.bookings.get(id_)))
        return changed

    def _round(self, now: float) -> float:
        world, ledger = self.world, self.world.ledger
        began = time.monotonic()
        if len(ledger.grants) >= _MOST_UNWRITTEN:
            return math.inf
        world.precedence.update(now)
        # Most events are echoes of our own writes, or a pod's progress.
        serials = ledger.serial, world.ground.serial
        if serials == self._stands[0] and now < self._stands[1]:
            return min(self._stands[1], world.precedence.lapses)
        found = Round(world, now, self.runner.resting, self._roomless)
        until = math.inf
        try:
            for grant in found.decisions():
                # Each round first goes past all that the last had tried, which must not use up its time.
                clock = time.monotonic()
                until = min(until, clock + max(clock - began, _STRETCH_SECONDS))
                if grant:
                    ledger.assume(grant)
                    self.runner.attend(grant.request.id, now)
                if len(ledger.grants) >= _MOST_UNWRITTEN or clock > until:
                    # Or constant change could keep the end of the lines from ever being reached.
                    self._roomless = found.roomless
                    return now
        finally:
            found.close()
            for id_ in found.faulty:
                self.runner.rest(id_)
                ledger.touch([id_])
        began = time.monotonic()
        ledger.changed_queues |= world.patience.review(found.blocked, now, self._searches_from)
        if (spent := time.monotonic() - began) > _STRETCH_SECONDS:
            # A hundred queues may be due together, and each write of a release would wait for a search.
            self._searches_from = now + 5 * spent
        if self._roomless:
            # Some have not been tried on the cluster as it is now.
            self._roomless = set()
            return now
        self._stands = serials, world.patience.due
        return min(world.patience.due, world.precedence.lapses)
