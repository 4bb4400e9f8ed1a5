"""Keeps the machine's inventory current: at once through udev, and through a cheap poll for the rest."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

import pyudev
from msgspec.structs import replace

from numafit.machine import Gpu, Machine, RdmaDevice
from numafit_agent.hardware import inventory, nvml, rdma

log = logging.getLogger(__name__)

# Not `net`: every pod's interface would cause a scan.
_SUBSYSTEMS = ("infiniband", "infiniband_verbs", "infiniband_mad", "pci", "cpu", "memory")
# One device brings several events, and its files appear among them.
_SETTLE_SECONDS = 0.1
_NVML_RETRY_SECONDS = 60.0


class Monitor:
    """`on_change(machine)` is called after each change. GPUs come late, so that NVML never holds RDMA up."""

    def __init__(self, root: Path, poll_seconds: float, *, on_change: Callable[[Machine], None]) -> None:
        self.machine = Machine()
        self.scanned = asyncio.Event()
        """Set once the first scan is complete, GPUs included."""
        self._root = root
        self._poll_seconds = poll_seconds
        self._on_change = on_change
        self._rescan = asyncio.Event()
        self._fingerprint: Hashable = None
        self._found: Machine = Machine()
        self._ask_nvml = asyncio.Event()

    async def run(self) -> None:
        with self._uevents():
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._scan())
                tasks.create_task(self._follow_gpus())
                await self._poll()

    async def _scan(self) -> None:
        while True:
            self._rescan.clear()
            self._fingerprint = await asyncio.to_thread(inventory.fingerprint, self._root)
            found = self._found = await asyncio.to_thread(inventory.read_machine, self._root)
            nvml_source = tuple(source for source in self.machine.sources if source.name == nvml.SOURCE)
            self._set(replace(found, gpus=self.machine.gpus, sources=found.sources + nvml_source))
            self._ask_nvml.set()
            await self._rescan.wait()
            await asyncio.sleep(_SETTLE_SECONDS)

    async def _follow_gpus(self) -> None:
        retry = None
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ask_nvml.wait(), retry)
            self._ask_nvml.clear()
            enriched = await _in_daemon_thread(nvml.enrich, self._found)
            gpus = _with_last_mig_modes(enriched.gpus, self.machine.gpus)
            self._set(replace(self.machine, gpus=gpus, sources=enriched.sources))
            self.scanned.set()
            failed = any(
                s.name == nvml.SOURCE and s.status in ("failed", "partial") for s in enriched.sources
            )
            retry = _NVML_RETRY_SECONDS if failed else None

    async def _poll(self) -> None:
        """A link going down sends no uevent, and neither does the NVIDIA driver's making a device file."""
        while True:
            await asyncio.sleep(self._poll_seconds)
            # A port's state comes from the HCA's firmware, which can hang; Allocate must not.
            before = self.machine.rdma
            fingerprint, devices = await asyncio.to_thread(self._glance, before)
            if fingerprint != self._fingerprint:
                self._rescan.set()
            elif devices is not before and self.machine.rdma is before:
                self._set(replace(self.machine, rdma=devices))

    def _glance(self, devices: tuple[RdmaDevice, ...]) -> tuple[Hashable, tuple[RdmaDevice, ...]]:
        return inventory.fingerprint(self._root), rdma.refresh_ports(self._root, devices)

    def _set(self, machine: Machine) -> None:
        if machine == self.machine:
            return
        for source in machine.sources:
            if source.status != "ok" and source not in self.machine.sources:
                level = logging.INFO if source.status == "absent" else logging.WARNING
                log.log(
                    level, f"source {source.status}", extra={"source": source.name, "reason": source.detail}
                )
        self.machine = machine
        self._on_change(machine)

    @contextlib.contextmanager
    def _uevents(self) -> Iterator[None]:
        try:
            # The kernel's own events need no udev daemon, and reach any pod on the host's network.
            monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
            for subsystem in _SUBSYSTEMS:
                monitor.filter_by(subsystem)
            monitor.start()
        except (ImportError, OSError) as error:
            log.warning("no udev events; hot-plug is found by polling", extra={"reason": str(error)})
            yield
            return

        def drain() -> None:
            try:
                if list(iter(lambda: monitor.poll(timeout=0), None)):
                    self._rescan.set()
            except OSError:
                # Events were lost.
                self._rescan.set()

        loop = asyncio.get_running_loop()
        loop.add_reader(monitor.fileno(), drain)
        try:
            yield
        finally:
            loop.remove_reader(monitor.fileno())


def _with_last_mig_modes(gpus: tuple[Gpu, ...], earlier: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    """A failure of NVML must not make a GPU in MIG mode look whole."""
    modes = {gpu.uuid: gpu.mig_enabled for gpu in earlier}
    return tuple(
        replace(gpu, mig_enabled=modes.get(gpu.uuid)) if gpu.mig_enabled is None else gpu for gpu in gpus
    )


async def _in_daemon_thread(work: Callable[[Machine], Machine], machine: Machine) -> Machine:
    """Unlike the loop's executor, such a thread does not delay our exit while NVML hangs."""
    future: concurrent.futures.Future[Machine] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work(machine))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
