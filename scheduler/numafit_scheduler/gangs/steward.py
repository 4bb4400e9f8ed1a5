"""Looks after a group's API objects: its status, its events, and the members of a plan that broke."""

from functools import partial

from numafit.kube.client import ApiError
from numafit_scheduler.gangs import podgroups
from numafit_scheduler.gangs import roster as rosters
from numafit_scheduler.gangs.group import Key
from numafit_scheduler.gangs.registry import Registry
from numafit_scheduler.gangs.roster import Roster
from numafit_scheduler.gangs.writer import Writer, age, reference, timestamp
from numafit_scheduler.traits import Owner


class Steward:
    def __init__(self, registry: Registry, writer: Writer) -> None:
        self._registry = registry
        self._writer = writer
        self._written: dict[Key, tuple[str, podgroups.Status]] = {}

    def forget_all(self) -> None:
        self._written.clear()

    def tend(self, roster: Roster, *, is_launching: bool, why: str) -> bool:
        """Returns whether it wants to see the group again, even if nothing changes."""
        unwritten = self._write_status(roster)
        if not (provisional := roster.provisional):
            return unwritten
        if roster.has_started:
            for pod in provisional:
                self._writer.confirm(pod)
        elif not (is_launching or roster.group.problem):
            self._roll_back_if_late(roster, why)
        return True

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
        # A stamp is cut to the second.
        if max(age(pod.provisional or "") for pod in roster.provisional) <= timeout + 1:
            return
        if any(self._writer.is_busy(("delete", pod.uid)) for pod in roster.provisional):
            return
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
