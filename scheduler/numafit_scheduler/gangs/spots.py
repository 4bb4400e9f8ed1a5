"""Where inside its node a pod lands. That is for the kubelet to choose, so we only pick nodes by it."""

from functools import lru_cache

from msgspec import Struct

from numafit.admission import Admitted
from numafit.node import CpuLayout, Holding, NodeState
from numafit_scheduler.cache import Cache
from numafit_scheduler.gangs.group import NUMA
from numafit_scheduler.objects import PodRecord


class Spot(Struct, frozen=True):
    zones: frozenset[int] = frozenset()
    switches: frozenset[int] = frozenset()
    """Trees of PCIe switches, each below one root port."""
    rails: tuple[str, ...] = ()
    """One for each of its HCAs, sorted. Empty for an HCA that is on none."""

    def at(self, level: str) -> frozenset[int]:
        return self.zones if level == NUMA else self.switches


def of(state: NodeState, holding: Holding) -> Spot:
    zones = {zone for block in holding.memory for zone in block.numa}
    homes = _zone_of_cpu(state.cpus)
    zones.update([homes[cpu] for cpu in holding.cpus if cpu in homes])
    held = {(resource, device): slots for resource, device, slots in holding.devices}
    switches: set[int] = set()
    rails: list[str] = []
    for resource in state.resources:
        for position, device in enumerate(resource.devices):
            if slots := held.get((resource.name, device.name)):
                zones.update(device.numa)
                switches.update([resource.wiring.places[position][1]] if resource.wiring else ())
                rails += resource.rails[position : position + 1] * slots
    return Spot(frozenset(zones), frozenset(switches), tuple(sorted(rails)))


@lru_cache(maxsize=256)
def _zone_of_cpu(layout: CpuLayout) -> dict[int, int]:
    return {cpu: core.numa for core in layout.cores for cpu in core.cpus}


def of_bound(cache: Cache, pod: PodRecord) -> Spot:
    """As its NRT has it, or else as it is predicted."""
    index, book = cache.index, cache.books.get(pod.node or "")
    if book and book.published and (holding := book.published.state.pods.get(pod.uid)):
        return of(book.published.state, holding)
    if book and book.steps and pod.uid in book.in_flight:
        verdict = index.admit(book.steps[list(book.in_flight).index(pod.uid)], pod.demand)
        if isinstance(verdict, Admitted):
            return of(verdict.next_state, verdict.holding)
    return Spot()
