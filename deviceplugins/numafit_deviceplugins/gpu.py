"""Pools of NVIDIA GPUs."""

from numafit.machine import Machine
from numafit_deviceplugins.config import PoolConfig
from numafit_deviceplugins.pool import Member, Pool, selects, slot_ids


def build(config: PoolConfig, machine: Machine) -> Pool:
    members = []
    skipped = []
    for gpu in machine.gpus:
        address = gpu.pci.address
        if not selects(config, virtual=gpu.pci.physical_function is not None):
            continue
        if gpu.uuid is None or gpu.minor is None:
            skipped.append(
                (address, f"the NVIDIA driver does not report it (driver: {gpu.pci.driver or 'none'})")
            )
        elif gpu.mig_enabled:
            skipped.append((address, "it is in MIG mode, and cannot be used whole"))
        else:
            # UUIDs are also the IDs of NVIDIA's plugin, so either can take over the other's pods.
            files = (f"/dev/nvidia{gpu.minor}",)
            members.append(Member(address, slot_ids(gpu.uuid, config), gpu.pci.numa, (address,), files))
    # By this variable NVIDIA's container runtime knows to mount the driver's libraries.
    return Pool(config, tuple(members), machine.gpu_control_files, "NVIDIA_VISIBLE_DEVICES", tuple(skipped))
