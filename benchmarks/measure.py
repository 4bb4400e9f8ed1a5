"""What all benchmarks share: clocks, percentiles and the table of results."""

import argparse
import math
import os
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil


def cpu_seconds(pid: int) -> float:
    """Of all the process's threads, to the nanosecond; /proc counts only ticks."""
    return time.clock_gettime(~pid << 3 | 2)


def rss_mib(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 2**20


def with_children(pid: int) -> list[int]:
    return [pid, *(child.pid for child in psutil.Process(pid).children())]


def percentile(samples: Sequence[float], share: float) -> float:
    return sorted(samples)[math.ceil(share * len(samples)) - 1]


def report(
    what: str, value: float, unit: str, *, at_most: float | None = None, at_least: float | None = None
) -> None:
    verdict = ""
    if at_most is not None:
        verdict = f"target <= {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
    if at_least is not None:
        verdict = f"target >= {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
    print(f"  {what:<62}{value:>9.{2 if abs(value) < 10 else 1}f} {unit:<10}{verdict}".rstrip(), flush=True)


def run(parts: Mapping[str, Callable[[], None]]) -> None:
    """Runs the parts named on the command line, or all of them."""
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - parts.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    print(f"{os.cpu_count()} cores of {model}, Python {platform.python_version()}")
    for name in chosen:
        print(f"\n{name}: {parts[name].__doc__} (load {os.getloadavg()[0]:.1f})", flush=True)
        parts[name]()
