"""What only NVIDIA's management library knows about the GPUs that sysfs has already shown."""

import threading
import time
from collections.abc import Callable
from typing import Any, Literal

from msgspec.structs import replace

from numafit import pci
from numafit.machine import Gpu, Machine, PciFunction, Source
from numafit_agent.hardware import formats

SOURCE = "nvml"

# The library belongs to the process, and so does a call that is stuck in it: no thread can be cancelled.
_in_use = threading.Lock()
_overdue = threading.Event()


def enrich(machine: Machine, *, timeout_seconds: float = 5.0) -> Machine:
    """The machine with NVML's facts on its GPUs, and an `nvml` source. Blocks for at most the timeout."""
    if not machine.gpus:
        return _with_source(machine, "absent", "not asked, as there are no GPUs")
    deadline = time.monotonic() + timeout_seconds
    if not _in_use.acquire(timeout=0 if _overdue.is_set() else timeout_seconds):
        return _with_source(machine, "failed", "an earlier NVML call has still not returned")
    _overdue.clear()
    query = _Query()
    threading.Thread(target=query.run, name=SOURCE, daemon=True).start()
    finished = query.finished.wait(deadline - time.monotonic())
    # Copies, because a thread that is late goes on writing.
    seen, problems = dict(query.gpus), list(query.problems)
    if not finished:
        _overdue.set()
        problems.insert(0, f"NVML did not answer within {timeout_seconds:g} s")
    elif query.absence is not None:
        return _with_source(machine, "absent", query.absence)

    gpus, matched = [], 0
    for gpu in machine.gpus:
        found = seen.get(gpu.pci.address)
        if found is not None and gpu.uuid is not None and found.uuid != gpu.uuid:
            problems.append(f"{gpu.pci.address} has another UUID in NVML, so the tree is another machine's")
            found = None
        elif found is None and finished and query.listed:
            problems.append(f"NVML does not report {gpu.pci.address}")
        matched += found is not None
        gpus.append(gpu if found is None else _merge(gpu, found))
    status: Literal["ok", "partial", "failed"] = "ok" if not problems else "partial" if matched else "failed"
    return _with_source(replace(machine, gpus=tuple(gpus)), status, formats.summary(problems))


def _with_source(
    machine: Machine, status: Literal["ok", "absent", "partial", "failed"], detail: str
) -> Machine:
    others = (source for source in machine.sources if source.name != SOURCE)
    return replace(machine, sources=(*others, Source(SOURCE, status, detail)))


def _merge(gpu: Gpu, found: Gpu) -> Gpu:
    facts = {name: getattr(found, name) for name in ("uuid", "minor", "model", "memory_bytes", "mig_enabled")}
    return replace(gpu, **{name: value for name, value in facts.items() if value is not None})


class _Query:
    """One visit to the library. Results appear GPU by GPU, so that a hang keeps those before it."""

    def __init__(self) -> None:
        self.gpus: dict[str, Gpu] = {}
        self.problems: list[str] = []
        self.absence: str | None = None
        self.listed = False
        self.finished = threading.Event()

    def run(self) -> None:
        try:
            import pynvml

            self._visit(pynvml)
        except (
            Exception
        ) as error:  # Besides its own errors, pynvml lets those of ctypes and decoding through.
            self.problems.append(f"NVML failed: {error}")
        finally:
            _in_use.release()
            self.finished.set()

    def _visit(self, nvml: Any) -> None:
        try:
            nvml.nvmlInit()
        except nvml.NVMLError_LibraryNotFound:
            self.absence = "libnvidia-ml.so.1 is not on the library path"
            return
        except nvml.NVMLError_DriverNotLoaded:
            self.absence = "the NVIDIA driver is not loaded"
            return
        try:
            for index in range(nvml.nvmlDeviceGetCount()):
                try:
                    self._read_gpu(nvml, index)
                except (nvml.NVMLError, ValueError) as error:
                    self.problems.append(f"NVML's GPU {index}: {error}")
            self.listed = True
        finally:
            nvml.nvmlShutdown()

    def _read_gpu(self, nvml: Any, index: int) -> None:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        bus_id = nvml.nvmlDeviceGetPciInfo(handle).busId
        address = pci.parse_address(bus_id)
        if address is None:
            raise ValueError(f"{bus_id!r} is not a PCI address")

        def ask(question: Callable[[Any], Any]) -> Any:
            try:
                return question(handle)
            except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
                return None
            except (nvml.NVMLError, ValueError) as error:
                self.problems.append(f"{address}: {error}")
                return None

        # Without its UUID, a GPU cannot be told from another machine's at the same address.
        uuid = ask(nvml.nvmlDeviceGetUUID)
        if not uuid:
            return
        memory, mig_modes = ask(nvml.nvmlDeviceGetMemoryInfo), ask(nvml.nvmlDeviceGetMigMode)
        self.gpus[address] = Gpu(
            pci=PciFunction(address),
            uuid=uuid,
            minor=ask(nvml.nvmlDeviceGetMinorNumber),
            model=ask(nvml.nvmlDeviceGetName),
            memory_bytes=memory.total if memory else None,
            # The current mode; the pending one takes effect only after a reset.
            mig_enabled=mig_modes[0] == nvml.NVML_DEVICE_MIG_ENABLE if mig_modes else None,
        )
