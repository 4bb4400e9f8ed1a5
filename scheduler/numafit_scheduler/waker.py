"""Wakes pods that we turned down, once they can fit.

kube-scheduler knows nothing of NRTs, and would leave such a pod for five minutes. Any update of the pod
makes it try again, so we touch an annotation.
"""

import asyncio
import heapq
import itertools
import logging
import time
from collections.abc import Callable, Collection, Iterator

import msgspec

from numafit.demand import Demand
from numafit.kube.client import MERGE_PATCH, ApiError, Client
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
    """Sets of nodes are bits, since thousands of pods may wait for thousands of nodes."""

    __slots__ = ("attempts", "news", "not_before", "offered", "pod", "rank")

    def __init__(self, pod: PodRecord, rank: tuple[int, int], offered: int) -> None:
        self.pod = pod
        self.rank = rank
        self.offered = offered
        self.news = 0
        """Those of the offered nodes that have come to fit since."""
        self.attempts = 0
        self.not_before = 0.0


class Waker:
    """Nobody is woken while `problem()` says that the pod would only get an error."""

    def __init__(self, api: Client, problem: Callable[[], str | None] = lambda: None) -> None:
        self.wakeups = 0
        self._problem = problem
        self._api = api
        self._groups: dict[Demand | None, dict[str, _Sleeper]] = {}
        """By shape, and under None the pods that are to be woken whatever the nodes say."""
        self._key_of: dict[str, Demand | None] = {}
        self._positions: dict[str, int] = {}
        self._changed: set[str] = set()
        self._serials = itertools.count()
        self._work = asyncio.Event()

    def __len__(self) -> int:
        return len(self._key_of)

    def turned_down(self, pod: PodRecord, priority: int, offered: Collection[str]) -> None:
        self.forget(pod.uid)
        positions = self._positions
        bits = bytearray((len(positions) + len(offered)) // 8 + 1)
        for name in offered:
            position = positions.setdefault(name, len(positions))
            bits[position >> 3] |= 1 << (position & 7)
        self._add(pod, priority, pod.demand, int.from_bytes(bits, "little"))

    def wake_once(self, pod: PodRecord) -> None:
        """For a pod that was turned down before our time, for reasons that we cannot know."""
        if pod.uid not in self._key_of:
            self._add(pod, 0, None, 0)
            self._work.set()

    def _add(self, pod: PodRecord, priority: int, key: Demand | None, offered: int) -> None:
        self._groups.setdefault(key, {})[pod.uid] = _Sleeper(pod, (-priority, next(self._serials)), offered)
        self._key_of[pod.uid] = key

    def forget(self, uid: str) -> None:
        if uid in self._key_of:
            key = self._key_of.pop(uid)
            del self._groups[key][uid]
            if not self._groups[key]:
                del self._groups[key]
            if not self._groups:
                self._positions.clear()

    def forget_all(self) -> None:
        for uid in list(self._key_of):
            self.forget(uid)

    def node_changed(self, name: str) -> None:
        if name in self._positions:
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
            chosen = heapq.nsmallest(_PODS_PER_ROUND, due, key=lambda sleeper: sleeper.rank)
            if not self._problem():
                await asyncio.gather(*map(self._wake, chosen))
            if candidates:
                self._work.set()
                await asyncio.sleep(_ROUND_SECONDS)

    def _find_rooms(self, cache: Cache) -> None:
        bits = {name: 1 << self._positions[name] for name in self._changed & self._positions.keys()}
        self._changed = set()
        changed = sum(bits.values())
        for demand, sleepers in self._groups.items() if bits else ():
            fitting = sum(bit for name, bit in bits.items() if demand and _fits(cache, name, demand))
            for sleeper in sleepers.values():
                if sleeper.offered & fitting & ~sleeper.news:
                    sleeper.attempts = min(sleeper.attempts, _ATTEMPTS - 1)
                sleeper.news = sleeper.news & ~changed | sleeper.offered & fitting

    def _candidates(self) -> Iterator[_Sleeper]:
        for demand, sleepers in self._groups.items():
            if demand is None:
                yield from (sleeper for sleeper in sleepers.values() if not sleeper.attempts)
            else:
                yield from (each for each in sleepers.values() if each.news and each.attempts < _ATTEMPTS)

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


def _fits(cache: Cache, name: str, demand: Demand) -> bool:
    """A pod that needs no alignment waits here only for reserved room."""
    return not demand.may_need_alignment or cache.index.fits(name, demand)
