"""Says how things stand: in each Queue's status, in waiting Reservations', and in events on jobs.

It is paced, and writes one thing at a time, so that it never stands in the way of a release.
"""

import asyncio
import logging
import time
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from numafit import eligibility
from numafit.kube.client import ApiError
from numafit.kube.events import shortened
from numafit_queues import queue as queues
from numafit_queues import reasons
from numafit_queues.bookings import Booking
from numafit_queues.clerk import Clerk
from numafit_queues.ledger import Phase
from numafit_queues.queue import Queue
from numafit_queues.reasons import Code, Judge
from numafit_queues.repairs import Repairs
from numafit_queues.requests import Request
from numafit_queues.sources import Sources
from numafit_queues.world import World
from numafit_scheduler.reservations import stored

log = logging.getLogger(__name__)

_BATCH_SECONDS = 0.25
_WRITE_SECONDS = 0.03
# Any change to a node may change the reasons of every queue.
_REFRESH_SECONDS = 10.0
_RETRY_SECONDS = 2.0
# Of a queue's jobs that wait their turn, only so many get events; `numafit explain` serves for the rest.
_TOLD = 3
_TOLD_AT_ONCE = 20


class Reporter:
    def __init__(
        self,
        world: World,
        sources: Sources,
        clerk: Clerk,
        repairs: Repairs,
        problem: Callable[[], str | None],
    ) -> None:
        self._world, self._sources, self._clerk = world, sources, clerk
        self._repairs, self._problem = repairs, problem
        self._rules = msgspec.json.encode(world.rules).decode()
        self._news = asyncio.Event()
        self._told: dict[str, dict[str, Code]] = {}
        """By queue and id."""
        self._refreshed = 0, 0.0
        """The ground's serial when all queues were last taken up, and when that was."""
        self._judge: tuple[int, Judge] | None = None

    def wake(self) -> None:
        self._news.set()

    async def run(self) -> None:
        ledger, ground = self._world.ledger, self._world.ground
        while True:
            await self._news.wait()
            await asyncio.sleep(_BATCH_SECONDS)
            self._news.clear()
            if self._refreshed[0] != ground.serial and ledger.lines:
                if time.monotonic() - self._refreshed[1] < _REFRESH_SECONDS:
                    self._news.set()
                else:
                    self._refreshed = ground.serial, time.monotonic()
                    ledger.changed_queues |= ledger.lines.keys()
            for name in sorted(ledger.changed_queues):
                if self._problem():
                    break
                ledger.changed_queues.discard(name)
                await self._report_safely(name)

    async def _report_safely(self, name: str) -> None:
        try:
            await self._report(name)
        except Exception as error:
            is_outdated = isinstance(error, ApiError) and error.status in (404, 409)
            fields = {"queue": name, "reason": str(error)}
            level = logging.DEBUG if is_outdated else logging.WARNING
            log.log(level, "cannot report", extra=fields, exc_info=not isinstance(error, ApiError))
            self._world.ledger.changed_queues.add(name)
            self._news.set()
            await asyncio.sleep(0 if is_outdated else _RETRY_SECONDS)

    async def _report(self, name: str) -> None:
        ledger, began = self._world.ledger, time.monotonic()
        queue, judge = ledger.queues.get(name), self._current_judge()
        status = queue and self._status(queue, judge)
        messages = self._messages(name, judge)
        news = self._news_for_jobs(name, judge)
        # Finding reasons takes at most a fifth of the time.
        pause = 4 * (time.monotonic() - began)
        if queue and status and status != queue.status:
            written = await self._clerk.set_queue_status(name, status)
            await self._sources.queues.reach(written.resource_version)
            pause += _WRITE_SECONDS
        for booking, wanted in messages:
            written = await self._clerk.set_status(booking.path, booking.version, wanted)
            await self._sources.bookings.reach(written.resource_version)
            await asyncio.sleep(_WRITE_SECONDS)
        for request, reason in news:
            is_fault = reason.code not in (Code.QUOTA, Code.ROOM, Code.BEHIND, Code.PAUSED)
            self._clerk.tell(request, reason.code, reason.text, warning=is_fault)
        await asyncio.sleep(pause + _WRITE_SECONDS * len(news))

    def _current_judge(self) -> Judge:
        serial = self._world.ground.serial
        if self._judge and self._judge[0] == serial:
            return self._judge[1].again(time.time())
        self._judge = serial, Judge(self._world, time.time())
        return self._judge[1]

    def _status(self, queue: Queue, judge: Judge) -> queues.Status:
        ledger, now = self._world.ledger, time.time()
        used, line = ledger.used(queue.name), ledger.lines.get(queue.name, [])
        first = next(
            (each for each in line if not reasons.aside(each, queue, now)), line[0] if line else None
        )
        return queues.Status(
            {name: eligibility.render(name, amount) for name, amount in used.items() if amount},
            queues.summary(queue, used),
            sum(each.phase is not Phase.HELD for each in ledger.charged.get(queue.name, {}).values()),
            len(line),
            shortened(f"{first.title}: {judge.reason(first).text}") if first else "",
            self._world.patience.firsts.get(queue.name),
            self._rules,
        )

    def _messages(self, name: str, judge: Judge) -> list[tuple[Booking, stored.Status]]:
        """The reservations whose status no longer says how they stand."""
        ledger, found = self._world.ledger, []
        for booking in ledger.bookings.values():
            entry = ledger.entries.get(booking.id)
            if booking.queue != name or entry is None or booking.id in ledger.grants:
                continue
            if entry.phase is Phase.WAITING:
                wanted = stored.Status(stored.PENDING, shortened(judge.reason(entry.request).text))
            else:
                lost = ", ".join(self._repairs.lost_nodes(booking.id))
                message = shortened(f"it waits for other room, having lost that on {lost}") if lost else None
                wanted = replace(booking.status, message=message)
            if wanted != booking.status:
                found.append((booking, wanted))
        return found

    def _news_for_jobs(self, name: str, judge: Judge) -> list[tuple[Request, reasons.Reason]]:
        ledger, now = self._world.ledger, time.time()
        queue, before = ledger.queues.get(name), self._told.pop(name, {})
        told: dict[str, Code] = {}
        news: list[tuple[Request, reasons.Reason]] = []
        ahead = 0
        for request in ledger.lines.get(name, ()):
            reason = reasons.aside(request, queue, now)
            if reason is None and (ahead := ahead + 1) <= _TOLD:
                reason = judge.reason(request)
            if reason is None or reason.code in (Code.READY, Code.BACK_OFF):
                continue
            if before.get(request.id) != reason.code:
                if len(news) == _TOLD_AT_ONCE:
                    ledger.changed_queues.add(name)
                    self._news.set()
                    continue
                news.append((request, reason))
            told[request.id] = reason.code
        if told:
            self._told[name] = told
        return news
