"""The kernel's list format for sets of CPUs or NUMA nodes, such as `0-3,8`."""

import re
from collections.abc import Iterable
from functools import lru_cache

_RANGE = re.compile(r"([0-9]+)(?:-([0-9]+))?")
# Far above any kernel's NR_CPUS; keeps a damaged list from filling memory.
_HIGHEST_ID = 65535


@lru_cache(maxsize=2048)
def parse(text: str) -> frozenset[int]:
    """The ids of a list. Raises ValueError if it is malformed."""
    ids: set[int] = set()
    for part in text.split(",") if text.strip() else ():
        match = _RANGE.fullmatch(part.strip())
        if match is None or not int(match[1]) <= int(match[2] or match[1]) <= _HIGHEST_ID:
            raise ValueError(f"{text!r} is not a list of ids such as 0-3,8")
        ids.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(ids)


def render(ids: Iterable[int]) -> str:
    """The shortest list that names these ids."""
    runs: list[list[int]] = []
    for number in sorted(set(ids)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
