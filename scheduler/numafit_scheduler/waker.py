"""Wakes pods that we turned down, once they can fit.

kube-scheduler knows nothing of NRTs, and would leave such a pod for five minutes. Any update of the pod
makes it try again, so we touch an annotation.
"""

import asyncio
import heapq
import itertools
import logging
import time
from collections.abc import Collection, Iterator

import msgspec

from numafit.demand import Demand
from numafit.kube.client import MERGE_PATCH, ApiError, Client
from numafit.podspec import PodSpec
from numafit_scheduler.binder import pod_path
from numafit_scheduler.cache import Cache
from numafit_scheduler.objects import PodRecord

log = logging.getLogger(__name__)

ANNOTATION = "numafit.io/woken-at"

# At most 100 writes a second. Small rounds also mean that room for one pod wakes few.
_PODS_PER_ROUND = 5
_ROUND_SECONDS = 0.05
# A wake-up that no filter call follows may have been lost, or kube-scheduler's own filters said no.
_ATTEMPTS = 3
_RETRY_SECONDS = 1.0


class _Sleeper:
    __slots__ = ("attempts", "not_before", "pod", "priority", "serial")

    def __init__(self, pod: PodRecord, priority: int, serial: int) -> None:
        self.pod = pod
        self.priority = priority
        self.serial = serial
        self.attempts = 0
        self.not_before = 0.0


class _Group:
    """Waiting pods that the same nodes would suit."""

    def __init__(self, demand: Demand | None) -> None:
        self.demand = demand
        """None for pods that are to be woken whatever the nodes say."""
        self.sleepers: dict[str, _Sleeper] = {}
        self.offered: set[str] = set()
        self.rooms: dict[str, int] = {}
        """Nodes that have come to fit, and when, by serial number."""


class Waker:
    def __init__(self, api: Client) -> None:
        self.wakeups = 0
        self._api = api
        self._groups: dict[object, _Group] = {}
        self._key_of: dict[str, object] = {}
        self._changed: set[str] = set()
        self._serials = itertools.count()
        self._work = asyncio.Event()

    def __len__(self) -> int:
        return len(self._key_of)

    def turned_down(self, pod: PodRecord, spec: PodSpec, offered: Collection[str]) -> None:
        key = pod.demand, msgspec.json.encode((spec.node_selector, spec.affinity, spec.tolerations))
        self._add(pod, spec.priority or 0, key, pod.demand).offered.update(offered)

    def wake_once(self, pod: PodRecord) -> None:
        """For a pod that was turned down before we started, for reasons that we cannot know."""
        if pod.uid not in self._key_of:
            self._add(pod, 0, None, None)
            self._work.set()

    def _add(self, pod: PodRecord, priority: int, key: object, demand: Demand | None) -> _Group:
        self.forget(pod.uid)
        group = self._groups.get(key) or self._groups.setdefault(key, _Group(demand))
        group.sleepers[pod.uid] = _Sleeper(pod, priority, next(self._serials))
        self._key_of[pod.uid] = key
        return group

    def forget(self, uid: str) -> None:
        if uid in self._key_of:
            key = self._key_of.pop(uid)
            del self._groups[key].sleepers[uid]
            if not self._groups[key].sleepers:
                del self._groups[key]

    def node_changed(self, name: str) -> None:
        if self._groups:
            self._changed.add(name)
            self._work.set()

    async def run(self, cache: Cache) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            self._find_rooms(cache)
            candidates = list(self._candidates())
            now = time.monotonic()
            due = (sleeper for sleeper in candidates if sleeper.not_before <= now)
            chosen = heapq.nsmallest(
                _PODS_PER_ROUND, due, key=lambda sleeper: (-sleeper.priority, sleeper.serial)
            )
            await asyncio.gather(*map(self._wake, chosen))
            if candidates:
                self._work.set()
                await asyncio.sleep(_ROUND_SECONDS)

    def _find_rooms(self, cache: Cache) -> None:
        changed, self._changed = self._changed, set()
        serial = next(self._serials)
        for group in self._groups.values():
            for name in changed & group.offered:
                if group.demand and cache.index.fits(name, group.demand):
                    group.rooms[name] = serial
                    for sleeper in group.sleepers.values():
                        sleeper.attempts = min(sleeper.attempts, _ATTEMPTS - 1)
                else:
                    group.rooms.pop(name, None)

    def _candidates(self) -> Iterator[_Sleeper]:
        """A pod that was turned down after a room appeared was not offered that node, so the room is no
        news.
        """
        for group in self._groups.values():
            if group.demand is None:
                yield from (sleeper for sleeper in group.sleepers.values() if not sleeper.attempts)
            elif group.rooms:
                newest = max(group.rooms.values())
                yield from (
                    s for s in group.sleepers.values() if s.serial < newest and s.attempts < _ATTEMPTS
                )

    async def _wake(self, sleeper: _Sleeper) -> None:
        pod = sleeper.pod
        sleeper.not_before = time.monotonic() + _RETRY_SECONDS
        patch = {"metadata": {"annotations": {ANNOTATION: f"{time.time():.3f}"}}}
        try:
            await self._api.send("PATCH", pod_path(pod), patch, msgspec.Raw, content_type=MERGE_PATCH)
            self.wakeups += 1
        except ApiError as error:
            if error.status == 404:
                self.forget(pod.uid)
                return
            log.warning(
                "cannot wake a pod", extra={"pod": f"{pod.namespace}/{pod.name}", "reason": str(error)}
            )
            if error.status is None or error.status >= 429:
                return
        sleeper.attempts += 1
