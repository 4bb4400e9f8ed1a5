"""A node's free room as plain counts per zone, which settle most nodes before `admit` has to run."""

from collections.abc import Iterator
from functools import lru_cache
from operator import ge, sub

from msgspec import Struct

from numafit import demand as demands
from numafit.demand import ContainerDemand, Demand
from numafit.node import CPU, CpuLayout, NodeState
from numafit.policy import Policy

Counts = tuple[int, ...]
"""One number for each of the hardware's columns."""
Zones = tuple[Counts, ...]


class Hardware(Struct, frozen=True, cache_hash=True):
    """What does not change as pods come and go. Nodes of one kind share one value."""

    policy: Policy
    cpus: CpuLayout
    columns: tuple[str, ...]
    """The resources that the kubelet aligns here: pinned CPUs, pinned memory, and devices with a locality."""
    capacity: Zones
    """From which the kubelet works out how many zones a request needs: reserved CPUs and unhealthy devices
    count.
    """
    distinct: tuple[tuple[str, int, int], ...]
    """Resources whose units are different devices, with the most devices in one zone and in the node."""
    regular: bool
    """Each device of a column is in exactly one zone, so the zones add up to the node."""


class Room(Struct, frozen=True, cache_hash=True):
    hardware: Hardware
    free: Zones


class Need(Struct, frozen=True):
    """A demand in the terms of one kind of hardware."""

    total: Counts
    """What its sidecars and app containers take together."""
    in_one_zone: tuple[Counts, ...]
    """Parts that must each fit into some zone. Empty if the policy lets them span."""
    impossible: bool


def of(state: NodeState) -> Room:
    columns: list[str] = []
    capacity: list[list[int]] = []
    free: list[list[int]] = []
    ids = [zone.id for zone in state.zones]
    if state.policy.pins_cpus:
        by_zone = [_cpus_by_zone(state.cpus).get(number, frozenset()) for number in ids]
        columns.append(CPU)
        capacity.append([len(cpus) for cpus in by_zone])
        free.append([len(cpus & state.free_cpus) for cpus in by_zone])
    if state.policy.pins_memory:
        tables = [{entry.type: entry for entry in zone.memory} for zone in state.zones]
        for kind in sorted({kind for table in tables for kind in table}):
            columns.append(kind)
            capacity.append([table[kind].allocatable if kind in table else 0 for table in tables])
            free.append([table[kind].free if kind in table else 0 for table in tables])
    distinct = []
    regular = True
    for resource in state.resources:
        slots, unused, members = (dict.fromkeys(ids, 0) for _ in range(3))
        placed = 0
        for device in resource.devices:
            placed += len(device.numa) == 1 and device.numa[0] in slots
            for number in device.numa:
                if number in slots:
                    slots[number] += device.slots
                    unused[number] += device.free
                    members[number] += 1
        if any(slots.values()):
            regular &= placed == len(resource.devices)
            columns.append(resource.name)
            capacity.append([*slots.values()])
            free.append([*unused.values()])
            if resource.distinct:
                distinct.append((resource.name, max(members.values()), len(resource.devices)))
    hardware = Hardware(state.policy, state.cpus, tuple(columns), _rows(capacity), tuple(distinct), regular)
    return Room(_shared(hardware), _rows(free))


def _rows(columns: list[list[int]]) -> Zones:
    return tuple(zip(*columns, strict=True))


@lru_cache(maxsize=1024)
def _shared(hardware: Hardware) -> Hardware:
    return hardware


@lru_cache(maxsize=256)
def _cpus_by_zone(layout: CpuLayout) -> dict[int, frozenset[int]]:
    zones = {core.numa for core in layout.cores}
    return {
        zone: frozenset(cpu for core in layout.cores if core.numa == zone for cpu in core.cpus)
        for zone in zones
    }


@lru_cache(maxsize=4096)
def need(hardware: Hardware, demand: Demand) -> Need:
    """Errs only towards letting a node through."""
    pinned = demand.guaranteed and not demand.pod_level
    parts = [(container.kind, dict(_aligned(container, pinned=pinned))) for container in demand.containers]
    lasting = demands.peak((kind, amounts) for kind, amounts in parts if kind != "init")

    def counts(amounts: dict[str, int]) -> Counts:
        return tuple(amounts.get(column, 0) for column in hardware.columns)

    policy = hardware.policy
    if policy.scope == "pod":
        # A pod's hints leave out memory types that only its sidecars ask for.
        hinted = {name for kind, amounts in parts for name in amounts if kind == "app" or "/" in name}
        units = [{name: amount for name, amount in lasting.items() if name in hinted}]
    else:
        units = [amounts for _, amounts in parts]
    narrow = [counts(unit) for unit in units if _is_confined(hardware, counts(unit))]
    impossible = any(
        amounts.get(name, 0)
        > (in_zone if policy.topology == "single-numa-node" and hardware.regular else in_node)
        for name, in_zone, in_node in hardware.distinct
        for _, amounts in parts
    )
    return Need(counts(lasting), tuple(dict.fromkeys(narrow)), impossible)


def _aligned(container: ContainerDemand, *, pinned: bool) -> Iterator[tuple[str, int]]:
    yield from container.devices
    if pinned:
        yield CPU, container.whole_cpus
        yield from container.memory


def _is_confined(hardware: Hardware, counts: Counts) -> bool:
    """`restricted` confines to one zone whatever an empty zone could hold."""
    policy = hardware.policy
    if not any(counts) or not hardware.regular:
        return False
    if policy.topology == "restricted" and "align-by-socket" not in dict(policy.cpu_options):
        return any(all(map(ge, zone, counts)) for zone in hardware.capacity)
    return policy.topology == "single-numa-node"


def shortfall(room: Room, wanted: Need) -> float:
    """0 if the counts may allow the pod; otherwise the share of it that is missing, at best."""
    if wanted.impossible:
        return 1.0
    worst = 0.0
    for part in wanted.in_one_zone:
        for zone in room.free:
            if all(map(ge, zone, part)):
                break
        else:
            worst = max(worst, min(_missing(zone, part) for zone in room.free))
    if worst or wanted.in_one_zone == (wanted.total,) or not room.hardware.regular or not room.free:
        return worst
    return _missing(tuple(map(sum, zip(*room.free, strict=True))), wanted.total)


def _missing(free: Counts, wanted: Counts) -> float:
    return max([1 - have / want for have, want in zip(free, wanted, strict=True) if have < want], default=0.0)


def likely_after(room: Room, wanted: Need) -> Zones:
    """The kubelet takes the lowest zone that will do; a pod that none holds is guessed to fill them in
    turn.
    """
    free = room.free
    for index, zone in enumerate(free):
        if all(map(ge, zone, wanted.total)):
            return (*free[:index], tuple(map(sub, zone, wanted.total)), *free[index + 1 :])
    after = []
    left = wanted.total
    for zone in free:
        taken = tuple(map(min, zone, left))
        after.append(tuple(map(sub, zone, taken)))
        left = tuple(map(sub, left, taken))
    return tuple(after)
