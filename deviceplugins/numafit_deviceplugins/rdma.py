"""Pools of RDMA devices."""

from collections.abc import Iterable

from numafit.machine import Machine, RdmaDevice
from numafit_deviceplugins.config import PoolConfig
from numafit_deviceplugins.pool import Member, Pool, selects, slot_ids

_ALL = "all"


def build(config: PoolConfig, machine: Machine) -> Pool:
    names = _stable_names(machine.rdma)
    members = []
    skipped = []
    for device in machine.rdma:
        if not selects(config, virtual=device.is_virtual_function):
            continue
        if device.uverbs is None:
            skipped.append((device.name, "it has no verbs device; is the ib_uverbs module loaded?"))
            continue
        name = names[device.name]
        addresses = (device.pci.address,) if device.pci else ()
        # The issm files stay out: opening one makes the holder a subnet manager.
        files = (device.uverbs, *device.umad)
        members.append(Member(name, slot_ids(name, config), device.numa, addresses, files, _fault(device)))
    if config.mode == "all" and members:
        members = [_as_one(members, config)]
    return Pool(config, tuple(members), (machine.rdma_cm,) if machine.rdma_cm else (), skipped=tuple(skipped))


def _stable_names(devices: Iterable[RdmaDevice]) -> dict[str, str]:
    """RDMA names follow probe order, so a device goes by its PCI address if it is first to claim it."""
    names: dict[str, str] = {}
    claimed = set()
    for device in sorted(devices, key=lambda device: device.indirect):
        name = device.pci.address if device.pci and device.pci.address not in claimed else device.name
        claimed.add(name)
        names[device.name] = name
    return names


def _fault(device: RdmaDevice) -> str | None:
    # A state that cannot be read is no evidence of a fault.
    if not device.ports or any(port.state in (None, "ACTIVE", "ACTIVE_DEFER") for port in device.ports):
        return None
    return f"{device.name}: " + ", ".join(f"port {port.number} is {port.state}" for port in device.ports)


def _as_one(members: list[Member], config: PoolConfig) -> Member:
    return Member(
        name=_ALL,
        ids=slot_ids(_ALL, config),
        numa=None,
        addresses=tuple(address for member in members for address in member.addresses),
        files=tuple(file for member in members for file in member.files),
        # Servers often have a port with no cable, which must not take the whole pool away.
        fault="no port is active" if all(member.fault for member in members) else None,
    )
