"""Takes the waiting groups in their one order, and decides for each: launch, preempt, keep nodes, or wait."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence

from msgspec import Struct, field

from numafit.kube.client import ApiError, Client
from numafit_scheduler.binder import BindError
from numafit_scheduler.cache import Cache
from numafit_scheduler.gangs import kinds, shortfall, survey, victims
from numafit_scheduler.gangs.group import Key, Source
from numafit_scheduler.gangs.holds import Hold, Holds, Purpose
from numafit_scheduler.gangs.launch import Launch
from numafit_scheduler.gangs.launcher import Launcher
from numafit_scheduler.gangs.offers import Offers
from numafit_scheduler.gangs.planner import Planner
from numafit_scheduler.gangs.preemptor import Preemptor
from numafit_scheduler.gangs.registry import Registry, lone_key
from numafit_scheduler.gangs.roster import Roster
from numafit_scheduler.gangs.steward import Steward
from numafit_scheduler.gangs.writer import Writer, age
from numafit_scheduler.objects import PodRecord
from numafit_scheduler.settings import Settings

log = logging.getLogger(__name__)

# The cache is polled, and only while a group waits or is being looked after.
_TICK_SECONDS = 0.1
# How long those behind wait for a group that is being bound, or for kube-scheduler's offers to it.
_RIGHT_OF_WAY_SECONDS = 2.0
# A group that does not fit gets at most about this share of the time.
_SHARE = 0.1
_LONGEST_REST_SECONDS = 60.0
_EVENT_SECONDS = 2.0
# From the last victim's going to the NRT showing it, and kube-scheduler's longest back-off.
_ARRIVAL_SECONDS = 20.0
_NEVER = float("-inf")


class _Wait(Struct):
    """What is remembered about a group. Losing it costs only time."""

    offers: Offers = field(default_factory=Offers)
    tried: object = None
    """What the cluster was like at the last attempt."""
    not_before: float = _NEVER
    failures: int = 0
    asked_at: float | None = None
    preempts_from: float = _NEVER
    futile_evictions: int = 0
    holds_from: float = _NEVER
    futile_holds: int = 0
    why: str = ""
    told: str = ""
    tellings: int = 0
    tells_from: float = _NEVER


class Marshal:
    """`problem()` says why we may not act. `wake(pod)` has kube-scheduler try a pod of no group again."""

    def __init__(
        self,
        settings: Settings,
        api: Client,
        cache: Cache,
        problem: Callable[[], str | None],
        wake: Callable[[PodRecord], None],
    ) -> None:
        self.results: Counter[str] = Counter()
        self.holds = Holds()
        self.registry = Registry(api, settings.scheduler_name, self._on_group)
        self.writer = Writer(api, problem)
        self._settings, self._cache, self._problem, self._wake = settings, cache, problem, wake
        self._steward = Steward(self.registry, self.writer)
        self._launcher = Launcher(cache, settings.levels, self.holds, self.writer, self._on_launched)
        self._preemptor = Preemptor(api, cache, settings.levels, self.holds, self.writer, self._is_current)
        self._waits: dict[Key, _Wait] = {}
        self._attention: set[Key] = set()
        self._deflected: dict[str, tuple[PodRecord, set[str]]] = {}
        self._news = asyncio.Event()
        self._clock = asyncio.get_running_loop().time

    def on_pod(self, old: PodRecord | None, new: PodRecord | None) -> None:
        self.registry.on_pod(old, new)
        if old and self._deflected and not (new and new.uid == old.uid and not new.node):
            self._deflected.pop(old.uid, None)

    def stand_down(self) -> None:
        self._launcher.stand_down()
        self.writer.stop()
        self._steward.forget_all()
        for table in (self.holds, self._waits, self._deflected):
            table.clear()
        self._attention = {*self.registry.members, *self.registry.lone}
        self._news.set()

    def seat(self, key: Key, pod: PodRecord, names: Sequence[str]) -> str | None:
        """A member's filter call: its node, if its group is being launched."""
        roster, offered = self.registry.roster(key), frozenset(names)
        wait = self._waits.setdefault(key, _Wait())
        if wait.offers.of(roster.group, pod) != offered:
            wait.tried = None
        wait.offers.note(roster.group, pod, offered, self._clock())
        self._attention.add(key)
        self._news.set()
        return self._launcher.seat(roster, pod, offered, wait.offers)

    @contextlib.asynccontextmanager
    async def turn(self, key: Key, pod: PodRecord, node: str) -> AsyncIterator[Mapping[str, str]]:
        """Around a member's binding, whose annotations it gives. Raises BindError."""
        launch = self._launcher.launches.get(key)
        if launch is None or pod.uid not in launch.pods:
            raise BindError("its gang has no plan")
        try:
            with launch.sending(pod.uid):
                await launch.await_turn(pod.uid, node)
                yield launch.annotations
        finally:
            self._news.set()

    def closed_to(self, pod: PodRecord) -> Mapping[str, Purpose]:
        """For a pod of no group."""
        return self.holds.closed_to(self._cache, lone_key(pod), pod) if self.holds else {}

    def deflected(self, pod: PodRecord, names: set[str]) -> None:
        """It has found no node, and is to be woken when one of these is no longer kept."""
        self._deflected[pod.uid] = pod, names

    def waiting(self) -> int:
        return sum(bool(self.registry.roster(key).waiting) for key in self.registry.members)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.registry.run())
            try:
                while True:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_TICK_SECONDS if self._has_work() else None):
                            await self._news.wait()
                    self._news.clear()
                    began = self._clock()
                    if not self._problem():
                        await self._round()
                    # Thousands of members arrive one by one, and each is news.
                    await asyncio.sleep(min(self._clock() - began, _TICK_SECONDS))
            finally:
                self.writer.stop()

    def _has_work(self) -> bool:
        return bool(self._attention or self._waits or self.holds or self._deflected or self._contenders())

    def _contenders(self) -> list[Key]:
        """The lone pods that outrank some bound pod."""
        if not (self._settings.preempt and self.registry.lone and self._cache.priorities):
            return []
        lowest = min(self._cache.priorities)
        return [key for key, pod in self.registry.lone.items() if pod.traits.priority > lowest]

    def _on_group(self, key: Key) -> None:
        if wait := self._waits.get(key):
            wait.tried = None
        if key.source is not Source.POD or wait or self._settings.preempt:
            self._attention.add(key)
            self._news.set()

    def _is_current(self, roster: Roster) -> bool:
        now = self.registry.roster(roster.group.key)
        waiting = {pod.uid for pod in now.waiting}
        return (
            not self._problem()
            and now.group == roster.group
            and all(pod.uid in waiting and not self._cache.is_claimed(pod.uid) for pod in roster.waiting)
        )

    async def _round(self) -> None:
        self._tend()
        keys = {key for key in self._waits if key.source is not Source.POD}.union(self._contenders())
        # A group that is partly bound is wasting room, and so comes first.
        for stale in sorted(map(self.registry.roster, keys), key=lambda r: (not r.provisional, r.rank)):
            launches, key = self._launcher.launches, stale.group.key
            if any(self._clock() - each.began < _RIGHT_OF_WAY_SECONDS for each in launches.values()):
                return
            wait = self._waits.setdefault(key, _Wait())
            circumstances = self._cache.version, len(self.holds), self._is_due(stale, wait)
            if key in launches or wait.tried == circumstances or self._clock() < wait.not_before:
                continue
            began, wait.tried = self._clock(), circumstances
            try:
                if await self._serve(self.registry.roster(key), wait):
                    return
            # One odd group must not cost the others their scheduler.
            except Exception as error:
                is_ours = not isinstance(error, ApiError)
                log.warning(
                    "cannot serve a group", extra={"group": str(key), "reason": str(error)}, exc_info=is_ours
                )
                self._rest(wait)
            wait.not_before = max(wait.not_before, began + min((self._clock() - began) / _SHARE, 10))
            await asyncio.sleep(0)
            if self._problem():
                return

    def _is_due(self, roster: Roster, wait: _Wait) -> tuple[bool, ...]:
        """What can come true through time alone."""
        now = self._clock()
        return now >= wait.preempts_from, now >= wait.tells_from, self._is_starving(roster, wait)

    def _tend(self) -> None:
        for key in list(self._launcher.launches):
            self._launcher.tend(self.registry.roster(key))
        for key in list(self._attention):
            roster, is_launching = self.registry.roster(key), key in self._launcher.launches
            why = self._waits[key].why if key in self._waits else ""
            is_gang = key.source is not Source.POD
            if not (is_gang and self._steward.tend(roster, is_launching=is_launching, why=why)):
                self._attention.discard(key)
            if is_gang and roster.waiting:
                self._waits.setdefault(key, _Wait())
            elif not (roster.waiting or is_launching):
                self._waits.pop(key, None)
                self.holds.pop(key, None)
        for key, hold in list(self.holds.items()):
            if hold.purpose is not Purpose.LAUNCH:
                self._review(key, hold)
        kept = {name for hold in self.holds.values() for name in hold.rooms} if self._deflected else set()
        for uid in [uid for uid, (_, names) in self._deflected.items() if not names <= kept]:
            self._wake(self._deflected.pop(uid)[0])

    def _review(self, key: Key, hold: Hold) -> None:
        """Ends a hold that leads nowhere. Each such end makes the next try rarer."""
        now, books, wait = self._clock(), self._cache.books, self._waits.setdefault(key, _Wait())
        left = {uid: name for uid, name in hold.awaited.items() if name in books and uid in books[name].pods}
        if len(left) < len(hold.awaited):
            hold.awaited, hold.since = left, now
        patience = self._settings.patience_seconds
        if hold.purpose is Purpose.PATIENCE:
            limit = patience * 2 ** min(wait.futile_holds, 20) if left else _ARRIVAL_SECONDS
        else:
            grace = (books[name].pods[uid].grace_seconds for uid, name in left.items())
            limit = max(grace, default=0) + _ARRIVAL_SECONDS
        roster = self.registry.roster(key)
        if now - hold.since <= limit and not shortfall.of_members(roster):
            return
        del self.holds[key]
        wait.tried = None
        if hold.purpose is Purpose.PATIENCE:
            wait.futile_holds, wait.holds_from = wait.futile_holds + bool(left), now + patience * bool(left)
        else:
            wait.preempts_from = now + _ARRIVAL_SECONDS * (2 ** min(wait.futile_evictions, 8) - 1)
            wait.futile_evictions += 1
            for pod in roster.waiting if key.source is Source.POD else ():
                self.writer.nominate(pod, None)

    async def _serve(self, roster: Roster, wait: _Wait) -> bool:
        """Returns whether those behind it must wait."""
        key = roster.group.key
        if key.source is Source.POD:
            await self._preempt(roster, roster.waiting, wait)
            return False
        if not roster.waiting or not self.registry.key_of(roster.waiting[0]):
            return self._pass_over(roster, wait)
        if lacks := shortfall.of_members(roster):
            if not (self.registry.is_loading and key.source is Source.POD_GROUP):
                self._report(roster, wait, lambda: lacks)
            else:
                wait.tried = None
            return False
        view = self.holds.view(self._cache, roster)
        unoffered = None
        for pods in _choices(roster):
            planner = Planner(self._cache, self._settings.levels, roster.group, pods, roster.bound)
            if planner.plan(view) is None:
                continue
            if (outcome := self._launch(roster, wait, planner)) is not None:
                return outcome
            unoffered = planner
        wait.asked_at = None
        if unoffered:
            why = "it has room, but not on the nodes that kube-scheduler offers; see its pods' events"
            self._report(roster, wait, lambda: [shortfall.Shortfall("", 0, 0, why)])
            self._rest(wait)
            return False
        wanted = roster.essential() or roster.waiting[:1]
        planner = Planner(self._cache, self._settings.levels, roster.group, wanted, roster.bound)
        self._report(roster, wait, lambda: shortfall.of_room(roster, planner, view))
        if not await self._preempt(roster, wanted, wait) and self._is_starving(roster, wait):
            self._keep_nodes(roster, wanted)
        return False

    def _pass_over(self, roster: Roster, wait: _Wait) -> bool:
        """We may not read PodGroups after all, so these pods are scheduled one by one."""
        if not wait.told:
            wait.told = "passed over"
            for pod in roster.waiting:
                self._wake(pod)
        return False

    def _launch(self, roster: Roster, wait: _Wait, blind: Planner) -> bool | None:
        """For members that fit by all that we can see. None if kube-scheduler's offers rule them out."""
        group, now = roster.group, self._clock()
        pods = [pod for kind in blind.kinds for pod in kind.members]
        followers = {p.uid for k in blind.kinds if any(map(k.follows, blind.kinds)) for p in k.members}
        leaders = [pod for pod in pods if pod.uid not in followers]

        def offered(pod: PodRecord) -> frozenset[str] | None:
            return None if pod.uid in followers else wait.offers.of(group, pod)

        if not wait.offers.lacking(group, leaders, _NEVER):
            planner = Planner(self._cache, self._settings.levels, group, pods, roster.bound, offered)
            if plan := planner.plan(self.holds.view(self._cache, roster)):
                wait.asked_at = None
                self._launcher.begin(roster, plan)
                return True
        # An offer is as old as the member's last try, and room may have come free since.
        is_first = wait.asked_at is None
        wait.asked_at = now if wait.asked_at is None else wait.asked_at
        stale = wait.offers.lacking(group, leaders, wait.asked_at)
        if not stale or now - wait.asked_at > _RIGHT_OF_WAY_SECONDS:
            return None
        for pod in stale if is_first else ():
            self.writer.wake(pod)
        wait.tried = None
        return True

    def _on_launched(self, roster: Roster, launch: Launch) -> None:
        wait = self._waits.setdefault(roster.group.key, _Wait())
        wait.tried, wait.told = None, ""
        self._attention.add(roster.group.key)
        self.results["broken" if launch.failure else "bound"] += 1
        if launch.failure:
            wait.why, wait.offers = launch.failure, Offers()
            self._steward.tell(roster, "PlanBroken", f"planning again: {launch.failure}", warning=True)
            if wait.failures:
                self._rest(wait)
            wait.failures = wait.failures or 1
        else:
            wait.why, wait.failures, wait.futile_evictions = "", 0, 0
            nodes = len({slot.node for slot in launch.plan})
            self._steward.tell(roster, "Scheduled", f"members bound: {len(launch.plan):,}; nodes: {nodes:,}")

    def _rest(self, wait: _Wait) -> None:
        wait.not_before = self._clock() + min(2.0 ** min(wait.failures, 10), _LONGEST_REST_SECONDS)
        wait.failures, wait.tried = wait.failures + 1, None

    def _report(self, roster: Roster, wait: _Wait, find: Callable[[], Sequence[shortfall.Shortfall]]) -> None:
        began = self._clock()
        if began < wait.tells_from:
            return
        wait.why = "; ".join(each.message for each in find())
        wait.tells_from = began + max(
            _EVENT_SECONDS * 2 ** min(wait.tellings, 6), (self._clock() - began) / _SHARE
        )
        if wait.why != wait.told:
            wait.told, wait.tellings = wait.why, wait.tellings + 1
            self._steward.tell(roster, "Unschedulable", wait.why, warning=True)
        else:
            wait.tells_from = began + (self._clock() - began) / _SHARE

    async def _preempt(self, roster: Roster, pods: Sequence[PodRecord], wait: _Wait) -> bool:
        """Returns whether room is on its way."""
        key = roster.group.key
        if (hold := self.holds.get(key)) and hold.purpose is Purpose.EVICTION:
            return True
        is_allowed = self._settings.preempt and pods and self._clock() >= wait.preempts_from
        if not (is_allowed and self._preemptor.may(roster, pods) and self._is_current(roster)):
            return False
        if (found := await self._preemptor.attempt(roster, pods)) is None:
            wait.preempts_from = self._clock() + 1
            return False
        if found.pods:
            self.results["preempted"] += 1
            self._steward.tell(roster, "Preempting", f"pods of lower priority evicted: {len(found.pods):,}")
            if key.source is Source.POD:
                self.writer.nominate(pods[0], found.plan[0].node)
        return True

    def _is_starving(self, roster: Roster, wait: _Wait) -> bool:
        key = roster.group.key
        if key.source is Source.POD or roster.bound or not roster.waiting or self._clock() < wait.holds_from:
            return False
        return age(roster.waiting[0].created) > self._settings.patience_seconds

    def _keep_nodes(self, roster: Roster, pods: Sequence[PodRecord]) -> None:
        """Closes to later pods the nodes that will soonest hold the group. Only one group at a time does."""
        key = roster.group.key
        keepers = [other for other, hold in self.holds.items() if hold.purpose is Purpose.PATIENCE]
        if key in self.holds or any(self.holds[other].rank < roster.rank for other in keepers):
            return
        if not self._is_current(roster):
            return
        planner = Planner(self._cache, self._settings.levels, roster.group, pods)
        view = survey.after_departures(self.holds.view(self._cache, roster))
        found = victims.find(planner, view, victims.passing(view, key))
        if found and found.pods:
            for other in keepers:
                del self.holds[other]
            self.holds[key] = hold = Hold.of(Purpose.PATIENCE, roster, found.plan, found.pods, self._clock())
            message = (
                f"nodes kept for it: {len(hold.rooms):,}; pods that have yet to end: {len(found.pods):,}"
            )
            self._steward.tell(roster, "KeepingNodes", message)


def _choices(roster: Roster) -> Iterator[Sequence[PodRecord]]:
    """All who wait; else just enough, the oldest or the smallest; else, beyond the minimum, one of a sort."""
    yield roster.waiting
    if len(roster.waiting) == 1:
        return
    if oldest := roster.essential():
        by_size = sorted(roster.waiting, key=lambda pod: kinds.size(pod.demand))
        if len(oldest) < len(roster.waiting):
            yield oldest
            if (smallest := roster.essential(by_size)) != oldest:
                yield smallest
    else:
        yield from ([pod] for pod in Offers().lacking(roster.group, roster.waiting, 0))
