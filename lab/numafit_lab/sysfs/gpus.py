"""What the NVIDIA driver shows of its GPUs."""

import itertools
import uuid
from collections.abc import Iterable, Iterator

from numafit_lab.machines import Machine
from numafit_lab.sysfs import pci
from numafit_lab.sysfs.tree import DEVICE_NODE, Entry, Folder

DRIVER_VERSION = "580.95.05"
CAPABILITIES = "proc/driver/nvidia/capabilities"
NVML_STATE = "run/nvml"
"""What only NVML can tell about the GPUs, for the stand-in library to read."""


def gpu_uuid(node_name: str, address: str) -> str:
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{node_name}/{address}')}"


def links(ends: Iterable[str]) -> str:
    """Each end is a GPU's address, or `switch`."""
    return "\n".join(f"{number}: {end}" for number, end in enumerate(ends))


def capability_minor(gpu_minor: int, gpu_instance: int, compute_instance: int = -1) -> int:
    """The driver sets minors aside for 15 GPU instances a GPU, each with 8 compute instances."""
    return 3 + (gpu_minor * 15 + gpu_instance) * 9 + compute_instance + 1


def _capability_minors(machine: Machine) -> Iterator[str]:
    yield from ("config 1", "monitor 2")
    for gpu, instance in itertools.product(sorted(gpu.minor for gpu in machine.gpus), range(15)):
        yield f"gpu{gpu}/gi{instance}/access {capability_minor(gpu, instance)}"
        yield from (
            f"gpu{gpu}/gi{instance}/ci{n}/access {capability_minor(gpu, instance, n)}" for n in range(8)
        )


def entries(machine: Machine, node_name: str) -> Iterator[Entry]:
    if not machine.gpus:
        return
    yield "proc/driver/nvidia/version", f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {DRIVER_VERSION}"
    yield "sys/module/nvidia/version", DRIVER_VERSION
    if machine.hcas:
        yield "sys/module/nvidia_peermem/version", DRIVER_VERSION
    yield "proc/driver/nvidia-caps/mig-minors", "\n".join(_capability_minors(machine))
    for name in ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"):
        yield f"dev/{name}", DEVICE_NODE
    for gpu in machine.gpus:
        address = gpu.pci.address
        yield from pci.bridge_entries(machine, gpu.pci)
        yield from pci.entries(machine, gpu.pci)
        yield f"dev/nvidia{gpu.minor}", DEVICE_NODE
        yield f"{NVML_STATE}/{address}/memory_bytes", str(gpu.memory_bytes)
        yield f"{NVML_STATE}/{address}/compute_capability", "{} {}".format(*gpu.compute_capability)
        yield f"{NVML_STATE}/{address}/links", links(["switch"] * gpu.nvswitch_links)
        yield f"{CAPABILITIES}/gpu{gpu.minor}/mig", Folder()
        yield (
            f"proc/driver/nvidia/gpus/{address}/information",
            f"Model: \t\t {gpu.model}\nIRQ:   \t\t {100 + gpu.minor}\n"
            f"GPU UUID: \t {gpu_uuid(node_name, address)}\nBus Type: \t PCIe\n"
            f"Bus Location: \t {address}\nDevice Minor: \t {gpu.minor}\nGPU Excluded:\t No",
        )
