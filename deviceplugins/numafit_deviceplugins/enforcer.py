"""Keeps a pod's RDMA limits in force for as long as one of its containers can use them, and no longer.

Linux has a fault here: a cgroup that is removed with a limit on it leaves a dangling pointer, and the kernel
crashes when that RDMA device is next removed. So limits are lifted as soon as the containers have gone,
before the kubelet removes the pod's cgroup. A container that starts again passes PreStartContainer again.
"""

import asyncio
import contextlib
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Set
from pathlib import Path

from asyncinotify import Inotify, Mask
from msgspec import Struct

from numafit_deviceplugins import limits
from numafit_deviceplugins.cgroups import CgroupError, Cgroups
from numafit_deviceplugins.ledger import Records
from numafit_deviceplugins.limits import Amounts
from numafit_deviceplugins.pool import Pool

log = logging.getLogger(__name__)

# The kubelet gives the runtime two minutes to create a container, and two to start it.
_START_SECONDS = 300.0

Bystanders = dict[str, frozenset[str]]
"""Pod UID -> the cgroups below its own from before any container had a device, such as its sandbox's."""


class _Pod(Struct):
    uid: str
    limits: Mapping[str, Amounts]
    bystanders: frozenset[str]
    before_start: frozenset[str] | None = None
    """While a container is starting, the cgroups that were there without it."""
    started_at: float = 0.0
    lifted: bool = False

    def needs_limits(self, children: Set[str], now: float) -> bool:
        if (before := self.before_start) is not None:
            sandbox_gone = bool(before) and not children
            if children - before or sandbox_gone or now > self.started_at + _START_SECONDS:
                self.before_start = None
        return self.before_start is not None or bool(children - self.bystanders)


class Enforcer:
    """All but `watch` block, and may be called from any thread."""

    def __init__(self, tree: Cgroups, known: Bystanders, remember: Callable[[Bystanders], None]) -> None:
        self.tree = tree
        self.outcomes: Counter[str] = Counter()
        self._known = known
        self._remember = remember
        self._pods: dict[Path, _Pod] = {}
        self._lock = threading.Lock()
        self._inotify: Inotify | None = None

    def impose(self, uids: Set[str], records: Records, pools: Mapping[str, Pool]) -> None:
        """Raises CgroupError unless the limits are in force afterwards.

        There are two pods if the kubelet has given a slot twice. Either may be starting, or have ended.
        """
        with self._lock:
            try:
                for uid in [uid for uid in uids if len(uids) > 1 and self.tree.find(uid)] or uids:
                    self._impose(uid, limits.by_hca(limits.of_pod(records.by_pod[uid], pools)))
            except CgroupError:
                self.outcomes["failed"] += 1
                raise
            self.outcomes["set"] += 1

    def _impose(self, uid: str, wanted: Mapping[str, Amounts]) -> None:
        cgroup = self.tree.require(uid)
        children = _children(cgroup)
        # A lifted pod has no container with a device, whatever else it has.
        is_new = cgroup not in self._pods and uid not in self._known and not self.tree.has_limits(cgroup)
        pod = self._track(cgroup, uid, wanted)
        if is_new or pod.lifted:
            pod.bystanders = children
            self._remember({each.uid: each.bystanders for each in self._pods.values()})
        pod.before_start, pod.started_at, pod.lifted = children, time.monotonic(), False
        self.tree.mend(cgroup, wanted)

    def restore(self, records: Records, pools: Mapping[str, Pool]) -> list[str]:
        """The kernel forgets a device's limits when it is removed. Returns what could not be put right."""
        with self._lock:
            for uid, entries in records.by_pod.items() if not self.tree.problem else ():
                # A pod with no cgroup has ended, or is yet to come to PreStartContainer.
                if (parts := limits.of_pod(entries, pools)) and (cgroup := self.tree.find(uid)):
                    with contextlib.suppress(CgroupError):
                        self._adopt(cgroup, uid, limits.by_hca(parts))
            # The checkpoint drops a pod that was deleted by force while its containers still run.
            cgroups = list(self._pods)
        return [problem for cgroup in cgroups if (problem := self.review(cgroup))]

    def _adopt(self, cgroup: Path, uid: str, wanted: Mapping[str, Amounts]) -> None:
        if cgroup in self._pods:
            self._pods[cgroup].limits = wanted
            return
        children, is_limited = _children(cgroup), self.tree.has_limits(cgroup)
        if uid not in self._known and not is_limited and len(children) < 2:
            return  # It has only its sandbox.
        pod = self._track(cgroup, uid, wanted)
        if is_limited and children and children <= pod.bystanders:
            # The agent before us may have just let a container start.
            pod.before_start, pod.started_at = children, time.monotonic()

    def review(self, cgroup: Path) -> str | None:
        """Sets or lifts one pod's limits, as is due. Returns what went wrong."""
        with self._lock:
            if (pod := self._pods.get(cgroup)) is None:
                return None
            try:
                self._settle(cgroup, pod)
            except CgroupError as error:
                if os.path.isdir(cgroup):
                    self.outcomes["failed"] += 1
                    return str(error)
                del self._pods[cgroup]
        return None

    def _settle(self, cgroup: Path, pod: _Pod) -> None:
        if pod.needs_limits(_children(cgroup), time.monotonic()):
            pod.lifted = False
            if devices := self.tree.mend(cgroup, pod.limits):
                self.outcomes["restored"] += 1
                log.info("limits restored", extra={"pod": pod.uid, "devices": devices})
        elif self.tree.lift(cgroup):
            pod.lifted = True
            self.outcomes["lifted"] += 1

    def _track(self, cgroup: Path, uid: str, wanted: Mapping[str, Amounts]) -> _Pod:
        if cgroup not in self._pods:
            self._pods[cgroup] = _Pod(uid, wanted, self._known.get(uid, frozenset()))
            self._add_watch(cgroup)
        self._pods[cgroup].limits = wanted
        return self._pods[cgroup]

    def _add_watch(self, cgroup: Path) -> None:
        try:
            if self._inotify:
                self._inotify.add_watch(cgroup, Mask.CREATE | Mask.DELETE | Mask.ONLYDIR)
        except FileNotFoundError:
            pass
        except OSError as error:
            log.error("cannot watch a pod's cgroup, to lift its limits in time", extra={"reason": str(error)})

    async def watch(self) -> None:
        """Runs until cancelled."""
        if self.tree.problem:
            return
        try:
            self._inotify = Inotify()
        except OSError as error:
            log.error(
                "cannot watch pods' cgroups, to lift their limits in time", extra={"reason": str(error)}
            )
            return
        with contextlib.closing(self._inotify):
            try:
                async for event in self._inotify:
                    for cgroup in [event.watch.path] if event.watch else list(self._pods):
                        await asyncio.to_thread(self.review, cgroup)
            finally:
                self._inotify = None


def _children(cgroup: Path) -> frozenset[str]:
    try:
        with os.scandir(cgroup) as entries:
            return frozenset([entry.name for entry in entries if entry.is_dir(follow_symlinks=False)])
    except OSError as error:
        raise CgroupError(f"cannot list {cgroup}: {error.strerror}") from error
