"""Grants that the kubelet has asked for and not yet recorded.

A PodResources List makes the kubelet rebuild its set of devices in use. If a pod has just ended, that drops
the devices of such a grant, and they can be handed out twice. So the exporter waits while one is open.
"""

import asyncio
import contextlib
from collections.abc import Iterable, Mapping, Set

# The kubelet says nothing when it abandons an admission.
_OPEN_SECONDS = 1.0


class OpenGrants:
    def __init__(self) -> None:
        self._open: dict[str, tuple[frozenset[str], float]] = {}
        self._changed = asyncio.Event()

    def __bool__(self) -> bool:
        return self._seconds_left() > 0

    def open(self, resource: str, ids: Iterable[str]) -> None:
        """Admission is serial, so this also closes the resource's earlier grant."""
        self._open[resource] = frozenset(ids), asyncio.get_running_loop().time() + _OPEN_SECONDS

    def close_recorded(self, recorded: Mapping[str, Set[str]]) -> None:
        """`recorded` has the IDs per resource in a device checkpoint that was just written."""
        self._open = {
            resource: (ids, deadline)
            for resource, (ids, deadline) in self._open.items()
            if not ids <= recorded.get(resource, frozenset())
        }
        self._changed.set()

    async def wait_until_closed(self) -> None:
        while (seconds := self._seconds_left()) > 0:
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), seconds)

    def _seconds_left(self) -> float:
        latest = max((deadline for _, deadline in self._open.values()), default=0.0)
        return latest - asyncio.get_running_loop().time()
