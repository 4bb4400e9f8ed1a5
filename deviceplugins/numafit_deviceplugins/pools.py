"""All the pools of a machine."""

from collections.abc import Iterable

from numafit.machine import Machine
from numafit_deviceplugins import gpu, rdma
from numafit_deviceplugins.config import PoolConfig
from numafit_deviceplugins.pool import Pool

_BUILDERS = {"rdma": rdma.build, "gpu": gpu.build}


def build(configs: Iterable[PoolConfig], machine: Machine) -> tuple[Pool, ...]:
    return tuple(_BUILDERS[config.devices](config, machine) for config in configs)
