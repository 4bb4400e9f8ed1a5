"""Carries out each job's and reservation's next step, one at a time for each, and tries again on failure."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from numafit.kube.client import ApiError
from numafit.kube.events import timestamp
from numafit_queues import crews, grants, jobs, metrics, shares, steps
from numafit_queues.clerk import Clerk
from numafit_queues.repairs import Repairs
from numafit_queues.sources import Sources
from numafit_queues.steps import Case, Step
from numafit_queues.world import World
from numafit_scheduler.gangs.writer import age
from numafit_scheduler.reservations import stored

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.02
_LONGEST_RETRY_SECONDS = 5.0
_LONGEST_REST_SECONDS = 300.0


class Runner:
    """Each step ends only when the watches show it, so nothing is decided on a state from before it."""

    def __init__(
        self, world: World, sources: Sources, clerk: Clerk, repairs: Repairs, counters: metrics.Counters
    ) -> None:
        self.resting: dict[str, float] = {}
        """Those that could not be started, and until when they are not tried."""
        self.tasks: dict[str, asyncio.Task[None]] = {}
        self._world, self._sources, self._clerk = world, sources, clerk
        self._repairs, self._counters = repairs, counters
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: Counter[str] = Counter()
        self._rests: Counter[str] = Counter()
        self._refused: set[str] = set()

    def stand_down(self) -> None:
        for task in self.tasks.values():
            task.cancel()
        for timer in self._timers.values():
            timer.cancel()
        for id_ in list(self._world.ledger.grants):
            self._world.ledger.withdraw(id_)
        for table in (self.resting, self._timers, self._failures, self._rests, self._refused):
            table.clear()

    def attend(self, id_: str, now: float) -> None:
        """The ledger must be settled."""
        if id_ in self.tasks:
            return
        if timer := self._timers.pop(id_, None):
            timer.cancel()
        case = self._case(id_)
        if not (case.request or case.booking) or (case.job and not case.job.is_suspended):
            self._forgive(id_)
        if self.resting.get(id_, math.inf) <= now:
            del self.resting[id_]
        due = steps.of(case, now)
        if due.step is None:
            self._failures.pop(id_, None)
        if due.step is Step.WITHDRAW:
            if self._failures.pop(id_, None):
                self.rest(id_)
            self._world.ledger.withdraw(id_)
        elif due.step:
            self.tasks[id_] = task = asyncio.create_task(self._run(id_, due.step, case))
            task.add_done_callback(lambda _: self._done(id_))
        elif (moment := min(due.look_again, self.resting.get(id_, math.inf))) < math.inf:
            # The wall clock may be set meanwhile.
            delay = min(moment - now + 0.001, 3600)
            self._timers[id_] = asyncio.get_running_loop().call_later(delay, self._world.ledger.touch, [id_])

    def _case(self, id_: str) -> Case:
        ledger = self._world.ledger
        job, booking, entry = ledger.jobs.get(id_), ledger.bookings.get(id_), ledger.entries.get(id_)
        case = Case(job, booking, ledger.grants.get(id_), entry.request if entry else None)
        if not (job and booking and entry):
            return case
        queue = ledger.queues.get(job.queue)
        # The use has its own charge in it already.
        own = tuple((resource, 0) for resource, _ in entry.request.charge)
        # A reservation keeps its quota when the queue's is lowered, and so do the jobs that use it.
        is_drawn = entry.within in ledger.charged.get(job.queue, ())
        is_allowed = bool(
            queue
            and queue.is_open_to(job.namespace)
            and (is_drawn or not shares.lack(queue, ledger.used(queue.name), own))
        )
        return replace(
            case,
            pods=ledger.crews.of(job),
            is_allowed=is_allowed and id_ not in self._refused,
            is_intact=not self._repairs.lost_nodes(id_),
        )

    def _done(self, id_: str) -> None:
        del self.tasks[id_]
        self._world.ledger.touch([id_])

    def _forgive(self, id_: str) -> None:
        self._rests.pop(id_, None)
        self.resting.pop(id_, None)
        self._refused.discard(id_)

    def rest(self, id_: str) -> None:
        """So that one job that cannot be started neither keeps room nor makes us spin."""
        self.resting[id_] = time.time() + min(2.0 ** min(self._rests[id_], 10) - 1, _LONGEST_REST_SECONDS)
        self._rests[id_] += 1

    async def _run(self, id_: str, step: Step, case: Case) -> None:
        try:
            await self._perform(id_, step, case)
            self._failures.pop(id_, None)
        except ApiError as error:
            await self._recover(id_, step, case, error)
        # One odd job must not cost the others their queue.
        except Exception:
            log.exception("a step failed", extra={"step": step.name, "object": id_})
            await asyncio.sleep(_LONGEST_RETRY_SECONDS)

    async def _recover(self, id_: str, step: Step, case: Case, error: ApiError) -> None:
        is_outdated = error.status in (404, 409)
        is_transient = is_outdated or error.status in (None, 401, 408, 429) or (error.status or 0) >= 500
        self._counters.write_errors.inc(not is_outdated)
        fields = {
            "step": step.name,
            "object": case.request.title if case.request else id_,
            "reason": str(error),
        }
        log.log(logging.DEBUG if is_outdated else logging.WARNING, "cannot write", extra=fields)
        if not is_transient and step in (Step.HOLD, Step.RELEASE) and case.request:
            if step is Step.HOLD:
                self._world.ledger.withdraw(id_)
                self.rest(id_)
            else:
                self._refused.add(id_)
            self._clerk.tell(case.request, "NotReleased", f"it will be tried again: {error}", warning=True)
            return
        failures = self._failures[id_] = self._failures[id_] + 1
        delay = min(_FIRST_RETRY_SECONDS * 2 ** min(failures - 1, 10), _LONGEST_RETRY_SECONDS)
        await asyncio.sleep(max(delay, error.retry_after))

    async def _perform(self, id_: str, step: Step, case: Case) -> None:
        booking = case.booking
        if step is Step.HOLD:
            await self._hold(case)
            return
        assert booking
        if step is Step.RELEASE:
            await self._release(case)
        elif step is Step.REQUEUE:
            await self._requeue(case)
        elif step is Step.RENEW:
            await self._set_status(case, replace(booking.status, expires_at=grants.moment(booking.expires)))
        elif step is Step.EXPIRE:
            message = None if booking.status.held_at else "it ended before it had quota and room"
            ended = grants.moment(min(booking.expires, time.time()))
            await self._set_status(
                case, stored.Status(stored.EXPIRED, message, None, booking.status.held_at, ended)
            )
        else:
            with _ignoring_absence():
                await self._clerk.delete(booking)
            await self._sources.bookings.until(lambda: self._world.ledger.bookings.get(id_) is not booking)
            if step is Step.ABANDON:
                fields = {"allowed": case.is_allowed, "intact": case.is_intact, "reservation": booking.path}
                log.warning("a place was held in vain", extra=fields)
                self._refused.discard(id_)
                self.rest(id_)

    async def _set_status(self, case: Case, status: stored.Status) -> None:
        assert case.booking
        written = await self._clerk.set_status(case.booking.path, case.booking.version, status)
        await self._sources.bookings.reach(written.resource_version)

    async def _hold(self, case: Case) -> None:
        grant, ledger = case.grant, self._world.ledger
        assert grant
        request = grant.request
        if case.booking:
            await self._set_status(case, grant.status)
        else:
            assert case.job
            made = await self._clerk.create_hold(case.job, grant)
            path = stored.path_of(made.namespace, made.name)
            written = await self._clerk.set_status(path, made.resource_version, grant.status)
            await self._sources.bookings.reach(written.resource_version)
        ledger.withdraw(request.id)
        nodes = len({place.node for place in grant.status.places})
        if case.booking and case.booking.keep:
            self._clerk.tell(request, "Moved", "its room was lost, and is now held elsewhere")
        elif not case.job:
            self._clerk.tell(request, "Held", f"pods: {request.size:,}; nodes: {nodes:,}")

    async def _release(self, case: Case) -> None:
        job, hold, request = case.job, case.booking, case.request
        assert job
        assert hold
        assert request
        annotations = {jobs.RELEASED_FOR: hold.mark, jobs.NOT_BEFORE: None}
        written = await self._clerk.suspend(job, suspended=False, annotations=annotations)
        self._counters.releases.labels(job.queue).inc()
        self._counters.waits.labels(job.queue).observe(max(age(job.created), 0))
        await self._sources.jobs[job.kind].reach(written.resource_version)
        nodes = len({place.node for place in hold.status.places})
        message = f"it has quota in {job.queue}, and a place; pods: {request.size:,}; nodes: {nodes:,}"
        ours = self._world.rules.scheduler_name
        is_stray = any(part.wish.spec.scheduler_name != ours for part in request.parts)
        if is_stray:
            message += f"; without `schedulerName: {ours}`, its pods may go elsewhere and be refused"
        self._clerk.tell(job, "Released", message, warning=is_stray)

    async def _requeue(self, case: Case) -> None:
        job, hold = case.job, case.booking
        assert job
        assert hold
        queue = self._world.ledger.queues.get(job.queue)
        pause = steps.back_off_seconds(queue.start_timeout_seconds if queue else 0, job.timeouts + 1)
        annotations = {
            jobs.RELEASED_FOR: hold.mark,
            jobs.TIMEOUTS: str(job.timeouts + 1),
            jobs.NOT_BEFORE: timestamp(math.ceil(time.time()) + pause),
        }
        written = await self._clerk.suspend(job, suspended=True, annotations=annotations)
        if queue:
            self._counters.timeouts.labels(queue.name).inc()
        await self._sources.jobs[job.kind].reach(written.resource_version)
        found = f"{crews.arrived(case.pods, hold.created):,} of its {hold.status.pods:,} pods"
        message = f"only {found} were bound in time; it is suspended, and tried again in {pause:,} s"
        self._clerk.tell(job, "TimedOut", message, warning=True)


@contextlib.contextmanager
def _ignoring_absence() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != 404:
            raise
