"""Looks after a group's API objects: its status, its events, and the members of a plan that broke."""

import math
import time
from functools import partial

from numafit.kube.client import ApiError
from numafit_scheduler.gangs import podgroups
from numafit_scheduler.gangs import roster as rosters
from numafit_scheduler.gangs.group import Key, Source
from numafit_scheduler.gangs.registry import Registry
from numafit_scheduler.gangs.roster import Roster
from numafit_scheduler.gangs.writer import Writer, age, reference, timestamp
from numafit_scheduler.traits import Owner

# A kubelet admits a pod within this time, if it is alive.
_ADMISSION_SECONDS = 15.0
_RETRY_SECONDS = 5.0


class Steward:
    def __init__(self, registry: Registry, writer: Writer) -> None:
        self._registry = registry
        self._writer = writer
        self._written: dict[Key, tuple[str, podgroups.Status]] = {}
        self._doomed: dict[Key, float] = {}
        """When each group's rollback began."""

    def forget_all(self) -> None:
        self._doomed.clear()
        self._written.clear()

    def tend(self, roster: Roster, *, is_launching: bool, why: str) -> bool:
        """Returns whether it wants to see the group again, even if nothing changes."""
        unwritten = self._write_status(roster)
        if not (provisional := roster.provisional):
            self._doomed.pop(roster.group.key, None)
            return unwritten
        if self._registry.is_in_doubt(roster.group.key):
            return True
        if roster.has_started and not self.is_rolling_back(roster):
            for pod in provisional:
                self._writer.confirm(pod)
        elif not (is_launching or roster.group.problem):
            self._roll_back_if_late(roster, why)
        return True

    def is_rolling_back(self, roster: Roster) -> bool:
        """Its bound members are on their way out, though the watch may not show that yet."""
        return roster.group.key in self._doomed

    def nominate(self, roster: Roster, node: str | None) -> None:
        """Only lone pods: kube-scheduler would hold one member's nomination against the others."""
        for pod in roster.waiting if roster.group.key.source is Source.POD else ():
            if pod.wish and (node or pod.wish.nominated):
                self._writer.nominate(pod, node)

    def tell(self, roster: Roster, reason: str, message: str, *, warning: bool = False) -> None:
        """On the PodGroup, else on what made the pods, else on the oldest of them."""
        key = roster.group.key
        if stored := self._registry.stored(key):
            about = Owner(podgroups.API_VERSION, "PodGroup", key.name, stored.uid)
        elif pod := next(iter((*roster.waiting, *roster.pods)), None):
            about = (pod.traits.owner if pod.member else None) or reference(pod)
        else:
            return
        self._writer.tell(key.namespace, about, reason, message, warning=warning)

    def _roll_back_if_late(self, roster: Roster, why: str) -> None:
        timeout = roster.group.timeout_seconds
        key, ages = roster.group.key, [age(pod.provisional or "") for pod in roster.provisional]
        # A stamp is cut to the second.
        if max(ages) <= timeout + 1 or (roster.is_placed and min(ages) < _ADMISSION_SECONDS):
            return
        if time.monotonic() - self._doomed.get(key, -math.inf) < _RETRY_SECONDS:
            return
        self._doomed[key] = time.monotonic()
        why = why or "a kubelet has not admitted its member"
        message = f"the group did not start whole within {timeout} s, so its bound members are deleted: {why}"
        self.tell(roster, "RolledBack", message, warning=True)
        for pod in roster.provisional:
            self._writer.roll_back(pod, message)

    def _write_status(self, roster: Roster) -> bool:
        """Compares with what we wrote last, lest we quarrel with another controller that writes it too."""
        key = roster.group.key
        if (stored := self._registry.stored(key)) is None:
            self._written.pop(key, None)
            return False
        if self._writer.is_busy(("status", key)):
            return True
        uid, before = self._written.get(key, ("", stored.status))
        before = before if uid == stored.uid else stored.status
        if (status := rosters.status(roster, before, timestamp())) == before:
            if not roster.pods:
                self._written.pop(key, None)
            return False
        self._writer.start(("status", key), partial(self._set_status, key, stored.uid, status))
        return True

    async def _set_status(self, key: Key, uid: str, status: podgroups.Status) -> None:
        try:
            await self._writer.set_status(key, status)
        except ApiError as error:
            # Asking again would not help.
            if error.status in (403, 404, 422):
                self._written[key] = uid, status
            raise
        self._written[key] = uid, status
