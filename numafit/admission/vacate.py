"""A node after pods have left it."""

from msgspec.structs import replace

from numafit.admission.memory_manager import refunded
from numafit.node import Device, Holding, NodeState, Resource


def release(state: NodeState, holding: Holding) -> NodeState:
    """The state once a pod with this holding has ended. Its `pods` are those of the state before."""
    resources = state.resources
    if holding.devices:
        freed: dict[str, dict[str, int]] = {}
        for resource, device, slots in holding.devices:
            freed.setdefault(resource, {})[device] = slots
        resources = tuple([_freed(r, freed[r.name]) if r.name in freed else r for r in resources])
    return replace(
        state,
        zones=refunded(state.zones, holding.memory),
        free_cpus=state.free_cpus | (holding.cpus - state.cpus.reserved) if holding.cpus else state.free_cpus,
        resources=resources,
    )


def _freed(resource: Resource, slots: dict[str, int]) -> Resource:
    # A slot that turned unhealthy while it was held does not come free.
    devices = [
        Device(d.name, d.numa, d.slots, min(d.free + slots[d.name], d.slots - d.unhealthy), d.unhealthy)
        if d.name in slots
        else d
        for d in resource.devices
    ]
    return replace(resource, devices=tuple(devices))


def filled(state: NodeState) -> NodeState:
    """The node with nothing free, for while a pod may have taken anything."""
    return replace(
        state,
        zones=tuple(replace(z, memory=tuple(replace(m, free=0) for m in z.memory)) for z in state.zones),
        free_cpus=frozenset(),
        resources=tuple(
            replace(r, devices=tuple(replace(d, free=0) for d in r.devices)) for r in state.resources
        ),
    )


def emptied(state: NodeState) -> NodeState:
    """The node with no pods. Unhealthy devices stay unhealthy."""
    return replace(
        state,
        zones=tuple(
            replace(
                zone,
                memory=tuple(replace(entry, free=entry.allocatable) for entry in zone.memory),
                memory_blocks=0,
                memory_group=(),
            )
            for zone in state.zones
        ),
        free_cpus=frozenset(cpu for core in state.cpus.cores for cpu in core.cpus) - state.cpus.reserved,
        resources=tuple(
            replace(resource, devices=tuple(replace(d, free=d.slots - d.unhealthy) for d in resource.devices))
            for resource in state.resources
        ),
        pods={},
    )
