"""Pools of NVIDIA GPUs."""

from collections.abc import Sequence

from numafit.machine import Gpu, Machine
from numafit_deviceplugins.config import PoolConfig
from numafit_deviceplugins.pool import Conditions, Member, Pool
from numafit_deviceplugins.selector import Traits


def traits(machine: Machine) -> dict[str, Traits]:
    """By PCI address."""
    return {gpu.pci.address: _traits(gpu) for gpu in machine.gpus}


def _traits(gpu: Gpu) -> Traits:
    function = gpu.pci
    values = {
        "vendors": function.vendor,
        "device_ids": function.device,
        "drivers": function.driver,
        "addresses": function.address,
    }
    return Traits(
        {key: (value,) for key, value in values.items() if value},
        virtual=function.physical_function is not None,
    )


def build(config: PoolConfig, machine: Machine, selected: Sequence[str], conditions: Conditions) -> Pool:
    members = []
    skipped = []
    for gpu in machine.gpus:
        address = gpu.pci.address
        if address not in selected:
            continue
        if gpu.uuid is None or gpu.minor is None:
            skipped.append(
                (address, f"the NVIDIA driver does not report it (driver: {gpu.pci.driver or 'none'})")
            )
        elif gpu.mig_enabled:
            skipped.append((address, "it is in MIG mode, and cannot be used whole"))
        else:
            # UUIDs are also the IDs of NVIDIA's plugin, so either can take over the other's pods.
            numa = gpu.pci.numa if config.numa_hints else None
            members.append(Member(address, (gpu.uuid,), numa, (address,), (f"/dev/nvidia{gpu.minor}",)))
    # By this variable NVIDIA's container runtime knows to mount the driver's libraries.
    return Pool(config, tuple(members), machine.gpu_control_files, "NVIDIA_VISIBLE_DEVICES", tuple(skipped))
