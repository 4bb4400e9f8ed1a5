"""The files that commands are given."""

import sys

from numafit import limits


def read(name: str) -> bytes:
    """`-` is stdin. Raises OSError, also past the size limit."""
    if name == "-":
        return limits.read(sys.stdin.buffer, limits.DOCUMENT_BYTES)
    with open(name, "rb") as file:
        return limits.read(file, limits.DOCUMENT_BYTES)
