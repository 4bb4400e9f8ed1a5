"""A job whose pods match a user's reservation of its queue takes that room and quota, ahead of the line."""

from collections import Counter

from msgspec.structs import replace

from numafit_queues import shares
from numafit_queues.ledger import Entry, Phase
from numafit_queues.requests import Request
from numafit_queues.world import World
from numafit_scheduler.gangs.planner import Plan
from numafit_scheduler.reservations.keeps import Keep


def offer(world: World, request: Request) -> tuple[Keep, Plan] | None:
    ledger, cache = world.ledger, world.cache
    if request.namespace not in cache.keeps.by_namespace or request.id not in ledger.jobs:
        return None
    first = request.parts[0]
    for keep in cache.keeps.open_to(first.traits, first.demand):
        entry = ledger.charged.get(request.queue, {}).get(f"{keep.namespace}/{keep.uid}")
        if not (entry and entry.phase is Phase.HELD and _has_quota(world, entry, request)):
            continue
        if all(keep.shape_for(part.traits, part.demand) for part in request.parts):
            names = dict.fromkeys(name for name in keep.seats if name in cache.facts)
            view = replace(world.ground.view(), names=names, seats_only=names, keeps=frozenset([keep.uid]))
            if plan := world.ground.place_within(request, view, keep.uid):
                return keep, plan
    return None


def _has_quota(world: World, reservation: Entry, request: Request) -> bool:
    """It has places left for all the pods, and the queue has quota for whatever they need beyond those."""
    ledger, id_ = world.ledger, reservation.request.id
    users = [each.request for each in ledger.charged[request.queue].values() if each.within == id_]
    if sum(each.size for each in users) + request.size > reservation.request.size:
        return False
    left = Counter(dict(reservation.request.charge))
    for each in users:
        left -= Counter(dict(each.charge))
    beyond = Counter(dict(request.charge)) - left
    return not shares.lack(ledger.queues[request.queue], ledger.used(request.queue), tuple(beyond.items()))
