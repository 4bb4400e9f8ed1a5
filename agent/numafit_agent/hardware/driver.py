"""The NVIDIA driver's own files, on the host or under the root that a driver container mounts."""

import os
import platform
from collections.abc import Hashable, Mapping
from pathlib import Path

from numafit.machine import MigInstance
from numafit_agent.hardware.tree import Tree

_MODULE = "sys/module/nvidia"
_CAPABILITIES = "proc/driver/nvidia/capabilities"
_MINORS = "proc/driver/nvidia-caps/mig-minors"
_CONTROL_FILES = ("/dev/nvidia-modeset", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidiactl")
_MULTIARCH = f"lib/{platform.machine()}-linux-gnu"
# `lib64` on its own is also where GKE's installer puts it, and `usr/lib` may hold a 32-bit one.
_LIBRARY_FOLDERS: tuple[str, ...] = ("usr/lib64", f"usr/{_MULTIARCH}", "lib64", _MULTIARCH, "usr/lib")
# Debian links to it by way of /etc/alternatives, which a container does not have of the host.
_LIBRARY_FOLDERS += (f"usr/{_MULTIARCH}/nvidia/current",)


def version(tree: Tree) -> str | None:
    return tree.read(f"{_MODULE}/version", str) or None


def incarnation(tree: Tree) -> int | None:
    """A number that changes when the module is loaded anew, which resets every GPU."""
    return dict(tree.identities(_MODULE)).get("version")


def library(tree: Tree, driver_root: str) -> str | None:
    """Where this process can open libnvidia-ml. Links resolve inside the driver root."""
    location = tree.locate(driver_root.strip("/"))
    inside = Tree(Path(location)) if location else None
    found = (inside.locate(f"{folder}/libnvidia-ml.so.1") for folder in _LIBRARY_FOLDERS) if inside else ()
    return next((os.path.abspath(each) for each in found if each), None)


def control_files(tree: Tree, driver_root: str) -> tuple[str, tuple[str, ...]]:
    """The host's folder whose `dev` has the most of them, and their paths in a container."""
    found = {
        root: tuple(path for path in _CONTROL_FILES if tree.exists(f"{root}{path}".lstrip("/")))
        for root in dict.fromkeys((driver_root.rstrip("/"), ""))
    }
    root, files = max(found.items(), key=lambda pair: len(pair[1]))
    return (root if root and files else "/"), files


def device_files(tree: Tree, dev_root: str) -> frozenset[str] | None:
    """The driver makes them only when they are first used, or `nvidia-modprobe` is run."""
    dev = f"{dev_root.rstrip('/')}/dev".lstrip("/")
    if not tree.exists(dev):
        return None
    own = [f"/dev/{name}" for name in tree.names(dev) if name.startswith("nvidia")]
    return frozenset([*own, *(f"/dev/nvidia-caps/{name}" for name in tree.names(f"{dev}/nvidia-caps"))])


def fingerprint(tree: Tree, driver_root: str) -> Hashable:
    """Changes when the driver's parts, or MIG instances, come or go. None of that sends a uevent."""
    gpus = [f"{_CAPABILITIES}/{name}/mig" for name in sorted(tree.names(_CAPABILITIES)) if name != "mig"]
    instances = [f"{gpu}/{name}" for gpu in gpus for name in sorted(tree.names(gpu))]
    dev_root, _ = control_files(tree, driver_root)
    return (
        dev_root,
        device_files(tree, dev_root),
        library(tree, driver_root),
        tuple((path, frozenset(tree.names(path))) for path in instances),
    )


def capability_minors(tree: Tree) -> dict[str, str]:
    """Not through `Tree.read`: the table has thousands of lines, and procfs gives them a page at a time."""
    try:
        with open(tree.locate(_MINORS) or "", errors="replace") as file:
            rows = [line.split() for line in file]
    except OSError:
        return {}
    return {row[0]: row[1] for row in rows if len(row) == 2 and row[1].isascii() and row[1].isdecimal()}


def capability_files(minors: Mapping[str, str], gpu_minor: int | None, each: MigInstance) -> tuple[str, ...]:
    base = f"gpu{gpu_minor}/gi{each.gpu_instance}"
    numbers = [minors.get(key) for key in (f"{base}/access", f"{base}/ci{each.compute_instance}/access")]
    return tuple(f"/dev/nvidia-caps/nvidia-cap{number}" for number in numbers) if all(numbers) else ()
