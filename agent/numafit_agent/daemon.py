"""Wires the agent's parts together, and runs them until a signal comes."""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import Iterator
from pathlib import Path

from numafit.kube import endpoints
from numafit.kube.client import Client
from numafit.machine import Machine
from numafit_agent import hotplug
from numafit_agent.config import Config, node_name
from numafit_agent.exporter.loop import Exporter
from numafit_agent.exporter.reader import Reader
from numafit_agent.kubelet import checkpoints, events, podresources
from numafit_agent.metrics import Metrics
from numafit_deviceplugins import pools, sockets
from numafit_deviceplugins.grants import OpenGrants
from numafit_deviceplugins.plugin import Phase, Plugin
from numafit_deviceplugins.pool import Pool

log = logging.getLogger(__name__)

_SIGN_OFF_SECONDS = 1.0


async def run(config: Config) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    kubelet = podresources.Client(Path(config.kubelet.root_dir))
    async with (
        Client(Path(config.kubeconfig) if config.kubeconfig else None, user_agent="numafit-agent") as api,
        contextlib.aclosing(kubelet),
    ):
        await _Agent(config, api, kubelet).run(stop)
    log.info("stopped")


class _Agent:
    def __init__(self, config: Config, api: Client, kubelet: podresources.Client) -> None:
        self._config = config
        self._plugin_dir = Path(config.kubelet.device_plugin_dir)
        self._grants = OpenGrants()
        self._metrics = Metrics()
        self._hardware = hotplug.Monitor(
            Path(config.root), config.hardware_poll_seconds, on_change=self._on_machine
        )
        self._plugins = [
            Plugin(
                Pool(pool),
                self._plugin_dir,
                self._grants,
                is_served=kubelet.is_served,
                on_change=self._on_plugin,
            )
            for pool in config.pools
        ]
        self._exporter = Exporter(
            node_name(config),
            api,
            Reader(config.kubelet, kubelet, api, self._grants),
            plugins=self._plugins,
            machine=lambda: self._hardware.machine,
            resync_seconds=config.resync_seconds,
            on_refresh=self._metrics.refreshed,
        )
        self._metrics.watch(self._exporter, self._plugins, lambda: self._hardware.machine)
        self._files = events.Watcher(
            Path(config.kubelet.root_dir),
            self._plugin_dir,
            on_state=self._exporter.pacer.hint,
            on_device_checkpoint=self._on_device_checkpoint,
            on_socket=self._on_socket,
        )

    async def run(self, stop: asyncio.Event) -> None:
        app = endpoints.application(self._problems, self._metrics.registry)
        async with endpoints.serving(app, self._config.listen), asyncio.TaskGroup() as group:
            log.info("started", extra={"node": node_name(self._config), "listen": self._config.listen})
            sockets.remove_abandoned(self._plugin_dir)
            plugins = [group.create_task(plugin.run()) for plugin in self._plugins]
            others = [
                group.create_task(part) for part in (self._hardware.run(), self._files.run(), self._export())
            ]
            await stop.wait()
            self._exporter.stopping = True
            for task in plugins:
                task.cancel()
            await asyncio.gather(*plugins, return_exceptions=True)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._exporter.sign_off(), _SIGN_OFF_SECONDS)
            for task in others:
                task.cancel()

    async def _export(self) -> None:
        await self._hardware.scanned.wait()
        # A reading makes thousands of short-lived values. By default they would set off collections,
        # each through all that the imports have made.
        gc.freeze()
        gc.set_threshold(20_000)
        await self._exporter.run()

    def _problems(self) -> Iterator[str]:
        for plugin in self._plugins:
            if plugin.phase is Phase.WAITING:
                yield f"{plugin.resource}: {plugin.detail}"
        if problem := self._exporter.problem:
            yield problem

    def _on_machine(self, machine: Machine) -> None:
        for plugin, pool in zip(self._plugins, pools.build(self._config.pools, machine), strict=True):
            _log_changes(plugin.pool, pool)
            plugin.update(pool)
        self._exporter.pacer.wake()

    def _on_plugin(self) -> None:
        self._exporter.devices_changed()

    def _on_socket(self) -> None:
        for plugin in self._plugins:
            plugin.check()
        self._exporter.devices_changed()

    def _on_device_checkpoint(self) -> None:
        if self._grants and (recorded := checkpoints.read_devices(self._plugin_dir)):
            self._grants.close_recorded(recorded.held_ids())
        self._exporter.pacer.hint()


def _log_changes(old: Pool, new: Pool) -> None:
    resource = {"resource": new.config.resource}
    for device, reason in sorted(set(new.skipped) - set(old.skipped)):
        log.warning("device not served", extra={**resource, "device": device, "reason": reason})
    before = {member.name: member.fault for member in old.members}
    after = {member.name: member.fault for member in new.members}
    if before.keys() != after.keys():
        log.info("pool changed", extra={**resource, "devices": list(after)})
    for name, fault in after.items():
        if fault and fault != before.get(name):
            log.warning("device unhealthy", extra={**resource, "device": name, "reason": fault})
        elif not fault and before.get(name):
            log.info("device healthy again", extra={**resource, "device": name})
