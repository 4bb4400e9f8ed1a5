"""What a container is given for its devices: files and environment variables."""

import json
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from numafit.machine import RdmaDevice
from numafit_deviceplugins import rdma
from numafit_deviceplugins.config import address_variable
from numafit_deviceplugins.pool import Member, Pool


class Grant(Struct, frozen=True):
    """A container's devices from one pool."""

    pool: Pool
    members: tuple[Member, ...]

    @classmethod
    def of(cls, pool: Pool, ids: Iterable[str]) -> "Grant":
        """Raises KeyError for an ID that is not in the pool."""
        return cls(pool, pool.members_behind(ids))

    @property
    def files(self) -> tuple[str, ...]:
        return (*(file for member in self.members for file in member.files), *self.pool.common_files)

    @property
    def own_env(self) -> Mapping[str, str]:
        """The variables that name the pool, and so cannot collide with another's."""
        config = self.pool.config
        addresses = dict.fromkeys(address for member in self.members for address in member.addresses)
        env = {address_variable(config.resource): ",".join(addresses)}
        if config.sriov_env:
            name = "PCIDEVICE_" + config.resource.upper().replace(".", "_").replace("/", "_")
            env[name] = ",".join(member.name for member in self.members)
            env[f"{name}_INFO"] = json.dumps({m.name: _sriov_info(m, self.pool) for m in self.members})
        return env


def common_env(grants: Sequence[Grant]) -> dict[str, str]:
    """The variables that list a container's devices, whichever pools they come from."""
    env = {}
    for grant in grants:
        if name := grant.pool.ids_variable:
            alike = (each for each in grants if each.pool.ids_variable == name)
            env[name] = ",".join(dict.fromkeys(m.ids[0] for each in alike for m in each.members))
    if any(grant.pool.config.library_env and member.hcas for grant in grants for member in grant.members):
        hcas = {hca.name: hca for grant in grants for member in grant.members for hca in member.hcas}
        # Without the `=` a name is a prefix, and mlx5_1 would also mean mlx5_10.
        env["NCCL_IB_HCA"] = "=" + ",".join(hcas)
        env["UCX_NET_DEVICES"] = ",".join(f"{name}:{n}" for name, hca in hcas.items() for n in _ports(hca))
    return env


def _ports(hca: RdmaDevice) -> list[int]:
    """UCX warns of each port that it is told to use and cannot."""
    active = [port.number for port in hca.ports if port.state in rdma.UP]
    return active or [port.number for port in hca.ports] or [1]


def _sriov_info(member: Member, pool: Pool) -> dict[str, dict[str, str]]:
    paths = {
        file.rpartition("/")[2].rstrip("0123456789"): file for file in (*member.files, *pool.common_files)
    }
    files: dict[str, str] = {kind: paths[kind] for kind in ("uverbs", "umad", "rdma_cm") if kind in paths}
    names = ",".join(hca.name for hca in member.hcas)
    return {"generic": {"deviceID": member.name}, "rdma": {**files, "rdma_dev": names}}
