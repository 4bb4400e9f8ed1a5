"""What the agent keeps through its own restarts, and forgets at a reboot."""

import logging
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from numafit_deviceplugins.folder import write_whole

log = logging.getLogger(__name__)

T = TypeVar("T")

_VERSION = 1


class _Envelope(Struct):
    version: int
    boot: str
    value: msgspec.Raw


class Stored(Generic[T]):
    """Losing the file costs only detail, so no failure here stops the agent."""

    def __init__(self, path: Path, kind: type[T], empty: T, *, boot_id: str) -> None:
        self._path = path
        self._boot_id = boot_id
        self.value = empty
        try:
            envelope = msgspec.json.decode(path.read_bytes(), type=_Envelope)
            if (envelope.version, envelope.boot) == (_VERSION, boot_id):
                self.value = msgspec.json.decode(envelope.value, type=kind)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, msgspec.DecodeError) as error:
            log.warning("stored state is unreadable", extra={"file": str(path), "reason": str(error)})

    def set(self, value: T) -> None:
        if value == self.value:
            return
        self.value = value
        envelope = _Envelope(_VERSION, self._boot_id, msgspec.Raw(msgspec.json.encode(value)))
        try:
            write_whole(self._path, msgspec.json.encode(envelope))
        except OSError as error:
            log.warning("cannot store state", extra={"file": str(self._path), "reason": error.strerror})
