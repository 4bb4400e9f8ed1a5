"""What a container is given for its devices: files and environment variables."""

import json
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from numafit import pci, wiring
from numafit.machine import PciFunction, RdmaDevice
from numafit_deviceplugins import rdma
from numafit_deviceplugins.config import address_variable
from numafit_deviceplugins.pool import Member, Pool

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"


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
        """As the container sees them."""
        own = (file for member in self.members for file in member.files)
        return tuple(dict.fromkeys((*own, *self.pool.common_files)))

    @property
    def gpus(self) -> list[PciFunction]:
        return [member.gpu.pci for member in self.members if member.gpu]

    @property
    def own_env(self) -> Mapping[str, str]:
        """The variables that name the pool, and so cannot collide with another's."""
        config = self.pool.config
        addresses = dict.fromkeys(address for member in self.members for address in member.addresses)
        env = {address_variable(self.pool.resource): ",".join(addresses)}
        if config.sriov_env:
            name = "PCIDEVICE_" + config.resource.upper().replace(".", "_").replace("/", "_")
            env[name] = ",".join(member.name for member in self.members)
            env[f"{name}_INFO"] = json.dumps({m.name: _sriov_info(m, self.pool) for m in self.members})
        return env


def common_env(grants: Sequence[Grant], gpus: Sequence[PciFunction] = ()) -> dict[str, str]:
    """The variables that list a container's devices, whichever pools they come from.

    `gpus` are those that the container has or, where that is not yet known, may come to have.
    """
    env = {}
    members = [member for grant in grants for member in grant.members]
    if own := sorted((pci.address_order(m.addresses[0]), m.uuid) for m in members if m.uuid):
        # By this variable NVIDIA's container runtime knows to mount the driver's libraries.
        env[VISIBLE_DEVICES] = ",".join(dict.fromkeys(uuid for _, uuid in own))
    if any(grant.pool.config.library_env and member.hcas for grant in grants for member in grant.members):
        hcas = _in_order_of(gpus, list({hca.name: hca for m in members for hca in m.hcas}.values()))
        # Without the `=` a name is a prefix, and mlx5_1 would also mean mlx5_10.
        env["NCCL_IB_HCA"] = "=" + ",".join(hca.name for hca in hcas)
        # UCX warns of each port that it is told to use and cannot. NCCL passes over those by itself.
        usable = [f"{hca.name}:{number}" for hca in hcas for number in _usable_ports(hca)]
        env["UCX_NET_DEVICES"] = ",".join(usable or [f"{hca.name}:1" for hca in hcas])
    return env


def _in_order_of(gpus: Sequence[PciFunction], hcas: Sequence[RdmaDevice]) -> list[RdmaDevice]:
    """An HCA with no GPU of its own follows that of its nearest."""
    gpus = sorted(gpus, key=lambda gpu: pci.address_order(gpu.address))
    if not gpus or len(hcas) == 1:
        return list(hcas)
    places = wiring.places((*gpus, *(hca.pci for hca in hcas if hca.pci)))
    left = [places[gpu.address] for gpu in gpus]
    right = [places[hca.pci.address] if hca.pci else wiring.nowhere(at) for at, hca in enumerate(hcas)]
    ranks = {
        h: (min(range(len(left)), key=lambda g: wiring.distance(left[g], place)), 1)
        for h, place in enumerate(right)
    }
    ranks |= {h: (g, 0) for _, g, h in wiring.matched(left, right)}
    return [hcas[h] for h in sorted(ranks, key=ranks.__getitem__)]


def _usable_ports(hca: RdmaDevice) -> list[int]:
    active = [port.number for port in hca.ports if port.state in (None, *rdma.UP)]
    # A VF comes up once its pod has it.
    return active or ([1] if hca.is_virtual_function or not hca.ports else [])


def _sriov_info(member: Member, pool: Pool) -> dict[str, dict[str, str]]:
    paths = {
        file.rpartition("/")[2].rstrip("0123456789"): file for file in (*member.files, *pool.common_files)
    }
    files: dict[str, str] = {kind: paths[kind] for kind in ("uverbs", "umad", "rdma_cm") if kind in paths}
    names = ",".join(hca.name for hca in member.hcas)
    return {"generic": {"deviceID": member.name}, "rdma": {**files, "rdma_dev": names}}
