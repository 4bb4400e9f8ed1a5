"""What the NVIDIA driver shows of its GPUs."""

import uuid
from collections.abc import Iterator

from numafit_lab.machines import Machine
from numafit_lab.sysfs import pci
from numafit_lab.sysfs.tree import DEVICE_NODE, Entry

DRIVER_VERSION = "580.95.05"
NVML_STATE = "run/nvml"
"""What only NVML can tell about the GPUs, for the stand-in library to read."""


def gpu_uuid(node_name: str, address: str) -> str:
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{node_name}/{address}')}"


def entries(machine: Machine, node_name: str) -> Iterator[Entry]:
    if not machine.gpus:
        return
    yield "proc/driver/nvidia/version", f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {DRIVER_VERSION}"
    yield "sys/module/nvidia/version", DRIVER_VERSION
    for name in ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"):
        yield f"dev/{name}", DEVICE_NODE
    for gpu in machine.gpus:
        address = gpu.pci.address
        yield from pci.bridge_entries(machine, gpu.pci)
        yield from pci.entries(machine, gpu.pci)
        yield f"dev/nvidia{gpu.minor}", DEVICE_NODE
        yield f"{NVML_STATE}/{address}/memory_bytes", str(gpu.memory_bytes)
        yield (
            f"proc/driver/nvidia/gpus/{address}/information",
            f"Model: \t\t {gpu.model}\nIRQ:   \t\t {100 + gpu.minor}\n"
            f"GPU UUID: \t {gpu_uuid(node_name, address)}\nBus Type: \t PCIe\n"
            f"Bus Location: \t {address}\nDevice Minor: \t {gpu.minor}\nGPU Excluded:\t No",
        )
