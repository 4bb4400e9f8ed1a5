"""Kubernetes quantities, such as `500m` and `1.5Gi`, as exact numbers."""

import re
from fractions import Fraction
from functools import lru_cache

_BINARY = {"Ei": 2**60, "Pi": 2**50, "Ti": 2**40, "Gi": 2**30, "Mi": 2**20, "Ki": 2**10}
_POWERS_OF_TEN = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_QUANTITY = re.compile(
    r"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))(?:[eE]([+-]?[0-9]{1,2})|([EPTGMK]i|[numkMGTPE]?))"
)


@lru_cache(maxsize=4096)
def parse(value: str | int | float) -> Fraction:
    """Raises ValueError if the value is no quantity."""
    match = _QUANTITY.fullmatch(str(value).strip())
    if match is None:
        raise ValueError(f"{value!r} is not a quantity such as 2, 500m or 1.5Gi")
    number, exponent, suffix = match.groups()
    if suffix in _BINARY:
        return Fraction(number) * _BINARY[suffix]
    return Fraction(number) * Fraction(10) ** (int(exponent) if exponent else _POWERS_OF_TEN[suffix])


def render_bytes(size: int) -> str:
    """The size, exactly, with the largest binary suffix that divides it."""
    for suffix, factor in _BINARY.items():
        if size and size % factor == 0:
            return f"{size // factor}{suffix}"
    return str(size)
