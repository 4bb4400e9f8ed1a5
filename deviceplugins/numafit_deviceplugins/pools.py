"""All the pools of a machine, and which of them each device joins."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from numafit.machine import Machine
from numafit_deviceplugins import gpu, rdma
from numafit_deviceplugins.config import PoolConfig, cannot_share
from numafit_deviceplugins.pool import Conditions, Member, Pool, numbered_ids

_KINDS = {"rdma": (rdma.traits, rdma.build), "gpu": (gpu.traits, gpu.build)}
_JOINERS_PER_DEVICE = 32
_UNKNOWN = Conditions()


class Selection(Struct, frozen=True):
    """What the selectors say of one device."""

    kind: str
    device: str
    """An RDMA name, or a GPU's PCI address."""
    pools: tuple[str, ...]
    rejections: Mapping[str, str]
    """Why each other pool of its kind does not select it."""
    clash: str | None
    """Set if it may not be in all of `pools`. It is then served by none."""


def select(configs: Sequence[PoolConfig], machine: Machine) -> Iterator[Selection]:
    for kind, (traits, _) in _KINDS.items():
        own = [config for config in configs if config.devices == kind]
        for device, found in traits(machine).items():
            rejections = {config.resource: why for config in own if (why := config.rejection(found))}
            wanting = [config for config in own if config.resource not in rejections]
            clashes = (
                f"both {a.resource} and {b.resource} select it, but an exclusive device has only one pool"
                for a, b in itertools.combinations(wanting, 2)
                if cannot_share(a, b)
            )
            resources = tuple(config.resource for config in wanting)
            yield Selection(kind, device, resources, rejections, next(clashes, None))


def build(
    configs: Sequence[PoolConfig], machine: Machine, conditions: Conditions = _UNKNOWN
) -> tuple[Pool, ...]:
    """The same resources, in the same order, for any machine."""
    selections = list(select(configs, machine))
    pools = []
    for config in configs:
        own = [each for each in selections if config.resource in each.pools]
        selected = [each.device for each in own if not each.clash]
        pool = _KINDS[config.devices][1](config, machine, selected, conditions)
        pool = replace(
            pool,
            common_files=(*pool.common_files, *config.extra_files),
            skipped=(*pool.skipped, *((each.device, each.clash) for each in own if each.clash)),
        )
        pools.append(_needing_cdi(pool, conditions) if config.inject == "cdi" else pool)
        if config.join:
            pools.append(_needing_cdi(_companion(pool), conditions))
    return tuple(pools)


def _companion(pool: Pool) -> Pool:
    """It has no NUMA tag, so that joining constrains no container's placement."""
    ids = numbered_ids(_JOINERS_PER_DEVICE * len(pool.members))
    return Pool(pool.config, (Member("join", ids, None, (), ()),) if ids else (), joining=True)


def _needing_cdi(pool: Pool, conditions: Conditions) -> Pool:
    if not conditions.cdi_problem:
        return pool
    return replace(pool, members=tuple(replace(each, fault=conditions.cdi_problem) for each in pool.members))
