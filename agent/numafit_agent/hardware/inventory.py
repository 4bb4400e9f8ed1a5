"""A whole machine, put together from sources that fail one by one."""

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from numafit.machine import Machine, Source
from numafit_agent.hardware import cpu, driver, formats, gpu, numa, pci, rdma
from numafit_agent.hardware.tree import SourceAbsentError, SourceFailedError, Tree

T = TypeVar("T")

_WATCHED_DIRECTORIES = (rdma.CLASS, rdma.VERBS_CLASS, rdma.MAD_CLASS, gpu.DIRECTORY)


def read_machine(root: Path, driver_root: str = "/") -> Machine:
    """What the `sys/`, `proc/` and `dev/` under `root` show. Faults go into `sources`; none is raised."""
    tree = Tree(root)
    cpus, cpu_source = _attempt(tree, "cpu", lambda: cpu.read(tree))
    nodes, numa_source = _attempt(tree, "numa", lambda: numa.read(tree, frozenset(each.id for each in cpus)))
    functions = pci.Functions(tree, frozenset(node.id for node in nodes))
    scanned, pci_source = _attempt(tree, "pci", functions.scan)
    hcas, rdma_source = _attempt(tree, "rdma", lambda: rdma.read(tree, functions))
    gpus, gpu_source = _attempt(tree, "gpu", lambda: gpu.read(tree, functions, scanned))
    # Emulated NUMA lists a CPU in several nodes; the lowest wins.
    node_of_cpu = {number: node.id for node in reversed(nodes) for number in node.cpus}
    dev_root, control_files = driver.control_files(tree, driver_root)
    return Machine(
        numa=nodes,
        cpus=tuple(replace(each, numa=node_of_cpu.get(each.id)) for each in cpus),
        pci=scanned,
        rdma=hcas,
        gpus=gpus,
        rdma_cm=rdma.connection_manager(tree),
        rdma_netns=rdma.netns_mode(tree),
        gpu_control_files=control_files,
        gpu_dev_root=dev_root,
        gpu_files=driver.device_files(tree, dev_root),
        gpu_driver=driver.version(tree),
        sources=(cpu_source, numa_source, pci_source, rdma_source, gpu_source),
    )


def fingerprint(root: Path, driver_root: str = "/") -> Hashable:
    """A value, cheap enough to poll, that changes when devices, their files or CPUs come or go."""
    tree = Tree(root)
    return (
        tuple(tree.identities(directory) for directory in _WATCHED_DIRECTORIES),
        rdma.connection_manager(tree),
        rdma.netns_mode(tree),
        driver.fingerprint(tree, driver_root),
        tree.read(f"{cpu.DIRECTORY}/online", str),
    )


def _attempt(tree: Tree, name: str, read: Callable[[], tuple[T, ...]]) -> tuple[tuple[T, ...], Source]:
    try:
        values = read()
    except SourceAbsentError as absence:
        # What could not be looked at is not known to be absent.
        if problems := tree.take_problems():
            return (), Source(name, "failed", formats.summary(problems))
        return (), Source(name, "absent", str(absence))
    except SourceFailedError as failure:
        return (), Source(name, "failed", formats.summary([str(failure), *tree.take_problems()]))
    except Exception as error:  # A reader's own bug must not cost the node its other devices.
        return (), Source(name, "failed", formats.summary([f"unexpected {error!a}", *tree.take_problems()]))
    problems = tree.take_problems()
    return values, Source(name, "partial" if problems else "ok", formats.summary(problems))
