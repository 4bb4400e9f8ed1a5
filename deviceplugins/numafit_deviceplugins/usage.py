"""How much of their RDMA limits pods use."""

import contextlib
from collections.abc import Mapping

from msgspec import Struct

from numafit_deviceplugins import cgroups, limits
from numafit_deviceplugins.cgroups import CgroupError, Cgroups
from numafit_deviceplugins.config import UNLIMITED
from numafit_deviceplugins.ledger import Records
from numafit_deviceplugins.limits import Amounts, Parts
from numafit_deviceplugins.pool import Pool

Key = tuple[str, str, str]
"""Resource, RDMA name and kind."""


class Use(Struct):
    used: float = 0
    limit: int = 0
    fullest: float = 0
    """The share of its own limit that the pod nearest to it uses."""


def read(tree: Cgroups, records: Records, pools: Mapping[str, Pool]) -> dict[Key, Use]:
    """A pod in two pools of an HCA counts in each by its limit there."""
    uses = {
        (pool.resource, hca.name, kind): Use()
        for pool in pools.values()
        if pool.limited
        for member in pool.members
        for hca in member.hcas
        for kind in Amounts.__struct_fields__
    }
    for uid, entries in records.by_pod.items() if uses and not tree.problem else ():
        if (parts := limits.of_pod(entries, pools)) and (cgroup := tree.find(uid)):
            with contextlib.suppress(CgroupError):
                _add_pod(uses, parts, cgroups.read(cgroup / "rdma.current"))
    return uses


def _add_pod(uses: Mapping[Key, Use], parts: Parts, current: Mapping[str, Amounts]) -> None:
    for hca, whole in limits.by_hca(parts).items():
        for kind in Amounts.__struct_fields__:
            if (limit := getattr(whole, kind)) == UNLIMITED:
                continue
            share = getattr(current.get(hca, Amounts()), kind) / limit
            for resource, part in parts[hca].items():
                use = uses[resource, hca, kind]
                use.used += share * getattr(part, kind)
                use.limit += getattr(part, kind)
                use.fullest = max(use.fullest, share)
