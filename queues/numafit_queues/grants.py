"""Turns a plan into what a Reservation's status says."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from numafit import selectors
from numafit_queues.ledger import Grant
from numafit_queues.requests import Request
from numafit_scheduler.cache import Cache
from numafit_scheduler.gangs.planner import Plan
from numafit_scheduler.reservations import stored
from numafit_scheduler.reservations.stored import Place

Spot = tuple[str, int]
"""A node, and the number of a pod set."""


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(math.floor(seconds), UTC)


def spots(plan: Plan) -> Iterator[Spot]:
    """Parts that are alike make one kind, whose members are dealt out in turn."""
    members = {slot.kind: iter(slot.kind.members) for slot in plan}
    return ((slot.node, int(next(members[slot.kind]).name)) for slot in plan)


def places(found: Iterable[Spot]) -> tuple[Place, ...]:
    """On each node they stay in the order of the plan."""
    runs = itertools.groupby(sorted(found, key=lambda spot: spot[0]))
    return tuple(Place(node, pod_set, len(list(run))) for (node, pod_set), run in runs)


def strangers(cache: Cache, request: Request, nodes: Iterable[str]) -> list[str]:
    """The matching pods that are on these nodes already."""
    selector = selectors.of(request.selector)
    pods = (pod for name in set(nodes) if name in cache.books for pod in cache.books[name].pods.values())
    return sorted(
        pod.uid
        for pod in pods
        if pod.namespace == request.namespace and selectors.selects(selector, pod.traits.labels)
    )


def of(
    cache: Cache,
    request: Request,
    found: Sequence[Spot],
    now: float,
    expires: float,
    within: str | None = None,
) -> Grant:
    status = stored.Status(
        stored.HELD,
        pods=len(found),
        held_at=moment(math.ceil(now)),
        expires_at=moment(expires),
        templates=tuple(part.template for part in request.parts),
        places=places(found),
        strangers=tuple(strangers(cache, request, (node for node, _ in found))),
        within=within,
        exclusive=request.is_exclusive,
    )
    reference = request.reference
    metadata = stored.ReservationMetadata(reference.name, request.namespace, f"for {reference.uid}")
    assert request.selector
    job = None if reference.api_version == stored.API_VERSION else reference
    keep = stored.keep_of(
        stored.Reservation(metadata, stored.Spec("", request.selector, (), job=job), status)
    )
    assert keep
    return Grant(request, status, keep, now)
