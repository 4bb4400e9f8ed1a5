"""The CDI spec of NVIDIA's container toolkit, through which a container gets the driver's libraries."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import Struct

log = logging.getLogger(__name__)

_KIND = "nvidia.com/gpu"

Edits = Mapping[str, Any]


class ToolkitDevice(Struct, frozen=True):
    name: str
    """In full, as the runtime takes it."""
    version: str
    edits: tuple[Edits, ...]
    """Those for all of the spec's devices, then its own."""

    @property
    def files(self) -> set[str]:
        nodes = self.edits[-1].get("deviceNodes") or ()
        return {str(node.get("path")) for node in nodes if isinstance(node, dict)}


class _Device(Struct, rename="camel"):
    name: str | int
    container_edits: dict[str, Any] = {}


class _Spec(Struct, rename="camel"):
    cdi_version: str
    kind: str
    devices: list[_Device]
    container_edits: dict[str, Any] | None = None


def find(devices: Iterable[ToolkitDevice], uuid: str, files: Sequence[str]) -> ToolkitDevice | None:
    """By UUID or, since the toolkit may name devices by index only, as the one with just these GPU files."""
    by_files = None
    for device in devices:
        if device.name == f"{_KIND}={uuid}":
            return device
        own = {
            file
            for file in device.files
            if file.removeprefix("/dev/nvidia").isdigit() or "nvidia-cap" in file
        }
        if own == set(files) and not device.name.endswith("=all") and "-" not in device.name:
            by_files = by_files or device
    return by_files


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
    content = path.read_bytes()
    if _KIND.encode() not in content:
        return []
    try:
        spec = msgspec.convert(yaml.load(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), _Spec)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        log.warning("a CDI spec is unreadable", extra={"file": str(path), "reason": str(error)})
        return []
    common = spec.container_edits or {}
    return [
        ToolkitDevice(f"{_KIND}={each.name}", spec.cdi_version, (common, each.container_edits))
        for each in spec.devices
        if spec.kind == _KIND
    ]
