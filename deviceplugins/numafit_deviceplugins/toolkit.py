"""The CDI spec of NVIDIA's container toolkit, through which a container gets the driver's libraries."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import Struct

from numafit import limits, yaml_loader

log = logging.getLogger(__name__)

_KIND = "nvidia.com/gpu"
_INDEX = re.compile(r"(gpu|mig)?[0-9:]+")
_GPU_FILE = re.compile(r"/dev/nvidia(-caps/nvidia-cap)?[0-9]+")
_LIBCUDA = re.compile(r"/libcuda\.so\.([0-9]+\.[0-9.]+)$")

Edits = Mapping[str, Any]


class ToolkitDevice(Struct, frozen=True):
    name: str
    """In full, as the runtime takes it."""
    version: str
    edits: tuple[Edits, ...]
    """Those for all of the spec's devices, then its own."""

    def fits(self, files: Sequence[str], driver: str | None) -> bool:
        """Whether it has just these GPU files, and this driver's libraries. A spec goes out of date."""
        own = {path for path in _paths(self.edits[-1], "deviceNodes", "path") if _GPU_FILE.fullmatch(path)}
        libraries = (
            _LIBCUDA.search(path) for part in self.edits for path in _paths(part, "mounts", "hostPath")
        )
        return own == set(files) and all(driver in (None, match[1]) for match in libraries if match)


def _paths(edits: Edits, kind: str, key: str) -> list[str]:
    items = edits.get(kind)
    return [str(item.get(key)) for item in items if isinstance(item, dict)] if isinstance(items, list) else []


class _Device(Struct, rename="camel"):
    name: str | int
    container_edits: dict[str, Any] = {}


class _Spec(Struct, rename="camel"):
    cdi_version: str
    kind: str
    devices: list[_Device]
    container_edits: dict[str, Any] | None = None


def find(
    devices: Iterable[ToolkitDevice], uuid: str, files: Sequence[str], driver: str | None
) -> ToolkitDevice | None:
    """By UUID or, since the toolkit may name devices by index only, by its files."""
    named = {device.name.partition("=")[2]: device for device in devices}
    names = [uuid, *filter(_INDEX.fullmatch, named)]
    return next((named[name] for name in names if name in named and named[name].fits(files, driver)), None)


class Reader:
    """Where two folders have a device, the later wins, as in the container runtime."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self._parsed: dict[tuple[Path, int, int], list[ToolkitDevice]] = {}

    def read(self) -> tuple[ToolkitDevice, ...]:
        """Parses only files that have changed."""
        earlier, self._parsed = self._parsed, {}
        for folder in self._folders:
            for path in sorted([*folder.glob("*.yaml"), *folder.glob("*.json")]):
                if path.name.startswith("numafit-"):
                    continue
                try:
                    status = path.stat()
                    key = path, status.st_mtime_ns, status.st_size
                    self._parsed[key] = earlier[key] if key in earlier else _parse(path)
                except OSError:
                    continue
        return tuple({each.name: each for devices in self._parsed.values() for each in devices}.values())


def _parse(path: Path) -> list[ToolkitDevice]:
    with path.open("rb") as file:
        content = limits.read(file, limits.STATE_BYTES)
    if _KIND.encode() not in content:
        return []
    try:
        # By way of JSON, since its edits are copied into specs of our own.
        spec = msgspec.json.decode(msgspec.json.encode(yaml_loader.load_quickly(content)), type=_Spec)
    except (yaml.YAMLError, ValueError, OverflowError, TypeError, RecursionError) as error:
        log.warning("a CDI spec is unreadable", extra={"file": str(path), "reason": str(error)})
        return []
    common = spec.container_edits or {}
    return [
        ToolkitDevice(f"{_KIND}={each.name}", spec.cdi_version, (common, each.container_edits))
        for each in spec.devices
        if spec.kind == _KIND
    ]
