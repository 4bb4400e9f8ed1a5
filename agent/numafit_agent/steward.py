"""Keeps the pools, and the files and limits that go with them, in step with the hardware."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from numafit.machine import Machine
from numafit_agent import damping, notices
from numafit_agent.config import Config
from numafit_agent.notices import Notice
from numafit_agent.paths import Paths
from numafit_deviceplugins import cdi, device_info, pools, rdma
from numafit_deviceplugins.cgroups import Cgroups
from numafit_deviceplugins.folder import Folder, FolderError
from numafit_deviceplugins.issuer import Issuer
from numafit_deviceplugins.plugin import Plugin
from numafit_deviceplugins.pool import Conditions, Pool

log = logging.getLogger(__name__)


class Steward:
    def __init__(
        self,
        config: Config,
        paths: Paths,
        *,
        own_variables: cdi.OwnVariables,
        is_served: Callable[[str], Awaitable[bool]],
        on_change: Callable[[], None],
        post: Callable[[Notice], None],
    ) -> None:
        self._config = config
        self._post = post
        plugin_dir, cgroups = Path(config.kubelet.device_plugin_dir), Cgroups(paths.cgroups)
        self.issuer = Issuer(plugin_dir, paths.cdi, cgroups, own_variables)
        self._conditions = Conditions(
            limits=config.rdma.limits, limits_problem=cgroups.problem, cdi_problem=self.issuer.cdi_problem
        )
        self._machine = Machine()
        self.plugins = [
            Plugin(pool, plugin_dir, self.issuer, is_served=is_served, on_change=on_change)
            for pool in pools.build(config.pools, self._machine, self._conditions)
        ]
        self.problems: list[str] = []
        """Faults in the config that only this node's devices bring out."""
        self._device_info = Folder(paths.device_info, partial(device_info.is_ours, config.pools))
        self._links: damping.History = {}
        self._probation: asyncio.TimerHandle | None = None
        self._standing: dict[str, set[Notice]] = {}
        self._check_limits = asyncio.Event()

    def on_machine(self, machine: Machine) -> None:
        self._machine = machine
        conditions = replace(self._conditions, flapping=self._flapping())
        built = pools.build(self._config.pools, machine, conditions)
        self.issuer.update(built)
        self._write_device_info(built)
        self._announce("pools", notices.standing(built, machine, conditions))
        for plugin, pool in zip(self.plugins, built, strict=True):
            names = [member.name for member in pool.members]
            if names != [member.name for member in plugin.pool.members]:
                log.info("pool changed", extra={"resource": pool.resource, "devices": names})
            for notice in notices.of_health(plugin.pool, pool):
                self._post(notice)
            plugin.update(pool)
        self.problems = [
            f"{s.device}: {s.clash}" for s in pools.select(self._config.pools, machine) if s.clash
        ]
        if conditions.limits_problem and any(pool.limited and pool.members for pool in built):
            self.problems.append(f"RDMA limits are required, but {conditions.limits_problem}")
        self.check_limits()

    def check_limits(self) -> None:
        self._check_limits.set()

    async def run(self) -> None:
        issuer = self.issuer
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._check_limits.wait(), self._config.resync_seconds)
            self._check_limits.clear()
            issuer.catch_up()
            if any(pool.limited for pool in issuer.pools.values()):
                problems = await asyncio.to_thread(
                    issuer.enforcer.restore, issuer.ledger.read(), issuer.pools
                )
                messages = [f"a running pod has lost its limits: {problem}" for problem in problems[:1]]
                self._announce("limits", [Notice("RdmaLimitsFailed", message) for message in messages])

    def _flapping(self) -> frozenset[str]:
        now, down = time.monotonic(), rdma.link_faults(self._machine).keys()
        self._links = damping.step(self._links, down, now, self._config.rdma.flap_hold_seconds)
        waits = damping.on_probation(self._links, now)
        if self._probation:
            self._probation.cancel()
        if waits:
            loop = asyncio.get_running_loop()
            self._probation = loop.call_later(min(waits.values()), lambda: self.on_machine(self._machine))
        return frozenset(waits)

    def _write_device_info(self, built: Iterable[Pool]) -> None:
        try:
            self._device_info.hold(device_info.files(built))
        except FolderError as error:
            self._announce("device-info", [Notice("DeviceInfoNotWritten", str(error))])
        else:
            self._announce("device-info", [])

    def _announce(self, topic: str, current: Iterable[Notice]) -> None:
        """Posts those that are new."""
        known, self._standing[topic] = self._standing.get(topic, set()), set()
        for notice in current:
            self._standing[topic].add(notice)
            if notice not in known:
                self._post(notice)
