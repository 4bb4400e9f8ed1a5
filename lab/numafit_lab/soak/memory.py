"""Whether a process's memory and open files stay flat."""

import statistics
from collections.abc import Sequence

from msgspec import Struct

# Caches and the allocator's arenas take this long to fill.
LEAST_SECONDS = 180.0
MOST_MIB = 2.0
MOST_FILES = 8


class Sample(Struct, frozen=True):
    at: float
    mib: float
    files: int


class Trend(Struct, frozen=True):
    """Medians of each third of a process's life. The first third is its warm-up."""

    seconds: float
    mib: tuple[float, ...]
    files: tuple[float, ...]

    @property
    def judged(self) -> bool:
        return self.seconds >= LEAST_SECONDS

    @property
    def leak(self) -> str | None:
        if not self.judged:
            return None
        if self.mib[2] - self.mib[1] > MOST_MIB:
            return f"grew from {self.mib[1]:.1f} to {self.mib[2]:.1f} MiB"
        if self.files[2] - self.files[1] > MOST_FILES:
            return f"went from {self.files[1]:.0f} to {self.files[2]:.0f} open files"
        return None


def trend(samples: Sequence[Sample]) -> Trend:
    """Needs three samples."""
    thirds = [samples[len(samples) * n // 3 : len(samples) * (n + 1) // 3] for n in range(3)]
    return Trend(
        samples[-1].at - samples[0].at,
        tuple(statistics.median(each.mib for each in third) for third in thirds),
        tuple(statistics.median(each.files for each in third) for third in thirds),
    )
