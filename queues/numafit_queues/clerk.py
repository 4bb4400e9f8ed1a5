"""All that the controller writes to the API server."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from numafit.kube import events
from numafit.kube.client import MERGE_PATCH, ApiError, Client
from numafit.kube.meta import Metadata, Object
from numafit_queues import bookings, jobs, queue
from numafit_queues.jobs import Job
from numafit_queues.ledger import Grant
from numafit_queues.requests import Request
from numafit_scheduler.reservations import stored
from numafit_scheduler.traits import Owner

log = logging.getLogger(__name__)

_JSON_PATCH = "application/json-patch+json"
_MOST_UNTOLD = 1000


class Clerk:
    """Nothing is written while `problem()` says that we may not act. All raise ApiError."""

    def __init__(self, api: Client, problem: Callable[[], str | None]) -> None:
        self._api, self._problem = api, problem
        self._untold: asyncio.Queue[tuple[str, object]] = asyncio.Queue(_MOST_UNTOLD)

    async def run(self) -> None:
        """Sends the events, one at a time."""
        while True:
            path, event = await self._untold.get()
            try:
                await self._send("POST", path, event)
            except ApiError as error:
                log.warning("cannot create an event", extra={"reason": str(error)})

    async def create_hold(self, job: Job, grant: Grant) -> Metadata:
        """It holds nothing until it has a status."""
        pod_sets = [
            {"count": part.count, "template": _template(part.template)} for part in grant.request.parts
        ]
        about = _without_nulls(msgspec.to_builtins(job.reference))
        body = {
            "apiVersion": stored.API_VERSION,
            "kind": bookings.KIND,
            "metadata": {"name": bookings.hold_name(job.reference), "ownerReferences": [about]},
            "spec": {
                "queue": job.queue,
                "selector": _without_nulls(msgspec.to_builtins(job.selector)),
                "podSets": pod_sets,
                "expiresAt": grant.status.expires_at,
                "job": about,
            },
        }
        return await self._send("POST", stored.path_in(job.namespace), body)

    async def set_status(self, path: str, version: str, status: stored.Status) -> Metadata:
        """Of a Reservation, if it is still at that version."""
        patch = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
            {"op": "add", "path": "/status", "value": _without_nulls(msgspec.to_builtins(status))},
        ]
        return await self._send("PATCH", f"{path}/status", patch, _JSON_PATCH)

    async def set_queue_status(self, name: str, status: queue.Status) -> Metadata:
        patch = [{"op": "add", "path": "/status", "value": _without_nulls(msgspec.to_builtins(status))}]
        return await self._send("PATCH", f"{queue.path_of(name)}/status", patch, _JSON_PATCH)

    async def delete(self, booking: bookings.Booking) -> None:
        await self._send("DELETE", booking.path, {"preconditions": {"uid": booking.uid}})

    async def suspend(self, job: Job, *, suspended: bool, annotations: Mapping[str, str | None]) -> Metadata:
        patch = jobs.suspension(job, suspended=suspended, annotations=annotations)
        return await self._send("PATCH", job.path, patch, MERGE_PATCH)

    def tell(self, about: Job | Request, reason: str, message: str, *, warning: bool = False) -> None:
        """An event that cannot be written is only logged."""
        subject: Owner = about.reference
        title = f"{subject.kind} {about.namespace}/{subject.name}"
        log.info(message, extra={"reason": reason, "object": title, "queue": about.queue})
        involved = {**_without_nulls(msgspec.to_builtins(subject)), "namespace": about.namespace}
        body = events.event(involved, {"component": "numafit-queues"}, reason, message, warning=warning)
        if not self._untold.full():
            self._untold.put_nowait((events.path(about.namespace), body))

    async def _send(self, method: str, path: str, body: object, kind: str = "application/json") -> Metadata:
        if problem := self._problem():
            raise ApiError(f"not ready: {problem}")
        return (await self._api.send(method, path, body, Object, content_type=kind)).metadata


def _template(template: stored.Template) -> object:
    """Only what bears on the place, so that no secret of a job's is copied."""
    spec = _without_nulls(msgspec.to_builtins(template.spec))
    return {"metadata": {"labels": template.labels}, "spec": spec}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list | tuple) else value
