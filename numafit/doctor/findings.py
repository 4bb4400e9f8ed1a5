"""One thing that is wrong, or that could not be looked at."""

from typing import Literal

from msgspec import Struct

Severity = Literal["error", "warning", "note", "unchecked"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note", "unchecked")
FAILING: tuple[Severity, ...] = ("error", "warning")


class Finding(Struct, frozen=True):
    id: str
    """A key of `fixes.FIXES`, unless a later agent found it."""
    severity: Severity
    message: str
    """Names neither the node nor the pod, so that equal findings fall together."""
    node: str | None = None
    pod: str | None = None
    """As `namespace/name`."""


def unchecked(reason: str, *ids: str) -> list[Finding]:
    return [Finding(each, "unchecked", reason) for each in ids]
