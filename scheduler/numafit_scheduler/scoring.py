"""What it costs to put a pod on a node. The cheapest node that admits the pod wins."""

from functools import lru_cache

from numafit.node import CPU
from numafit_scheduler.room import Counts, Hardware, Room, Zones
from numafit_scheduler.settings import Strategy


def cost(strategy: Strategy, before: Room, after: Zones) -> float:
    """`after` is what is free per zone once the kubelet has placed the pod. The size is below 1,000."""
    hardware = before.hardware
    touched = [index for index, zone in enumerate(after) if zone != before.free[index]] or range(len(after))
    left = sum(_free_share(hardware, index, after[index]) for index in touched) / max(len(touched), 1)
    if strategy is Strategy.SPREAD:
        return -left
    if strategy is Strategy.PACK:
        return left
    stranded = sum(
        _stranded(hardware, index, after[index]) - _stranded(hardware, index, before.free[index])
        for index in touched
    )
    return stranded + left


@lru_cache(maxsize=1024)
def _scarce_columns(hardware: Hardware) -> tuple[int, ...]:
    shared = {name for name, _, _ in hardware.distinct}
    return tuple(
        i for i, name in enumerate(hardware.columns) if name == CPU or ("/" in name and name not in shared)
    )


def _shares(hardware: Hardware, zone: int, free: Counts) -> list[float]:
    capacity = hardware.capacity[zone]
    return [free[column] / capacity[column] for column in _scarce_columns(hardware) if capacity[column]] or [
        0.0
    ]


def _free_share(hardware: Hardware, zone: int, free: Counts) -> float:
    shares = _shares(hardware, zone, free)
    return sum(shares) / len(shares)


def _stranded(hardware: Hardware, zone: int, free: Counts) -> float:
    shares = _shares(hardware, zone, free)
    return max(shares) - min(shares)
