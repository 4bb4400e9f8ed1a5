"""The real pynvml over the lab's stand-in library. A process loads that once, so each test starts its own."""

import json
import os
import subprocess
import sys

import msgspec
import pytest

from numafit.machine import Machine, Source
from numafit_agent.hardware.inventory import read_machine
from numafit_agent.hardware.nvml import enrich
from numafit_lab import nvml as stand_in
from numafit_lab.machines import MACHINES, numa_nodes
from numafit_lab.sysfs import write_tree
from tests.unit.hardware.trees import Sysfs

LAYOUT = msgspec.structs.replace(
    MACHINES["reference"], numa=numa_nodes(2, cores=1), gpus=MACHINES["reference"].gpus[:3], hcas=()
)
ADDRESSES = [gpu.pci.address for gpu in LAYOUT.gpus]
MEMORY = LAYOUT.gpus[0].memory_bytes
PRELUDE = """
import json, pathlib, sys, threading, msgspec
from numafit_agent.hardware.inventory import read_machine
from numafit_agent.hardware.nvml import enrich
from numafit_lab import nvml as stand_in
root = pathlib.Path(sys.argv[1])
machine = read_machine(root)
def report(value): print(msgspec.json.encode(value).decode())
"""


@pytest.fixture
def root(tmp_path):
    write_tree(LAYOUT, tmp_path / "host", "n0")
    return tmp_path / "host"


@pytest.fixture
def run(root):
    environment = stand_in.environment(root)
    if not environment:
        pytest.skip("the stand-in libnvidia-ml needs a C compiler")

    def run(program="report(enrich(machine, timeout_seconds=60))", *, tree=root, result=Machine):
        command = [sys.executable, "-c", PRELUDE + program, str(tree)]
        return msgspec.json.decode(
            subprocess.check_output(command, env=os.environ | environment), type=result
        )

    return run


def test_nvml_is_not_asked_when_there_are_no_gpus():
    once = enrich(Machine())
    assert once.sources == (Source("nvml", "absent", "not asked, as there are no GPUs"),)
    assert enrich(once) == once


def test_a_missing_library_is_absent(run, root):
    machine = run(
        "import pynvml\n"
        "def missing(name): raise OSError(name)\n"
        "pynvml.CDLL = missing\n"
        "report(enrich(machine, timeout_seconds=60))"
    )
    assert machine.sources[-1] == Source("nvml", "absent", "libnvidia-ml.so.1 is not on the library path")
    assert machine.gpus == read_machine(root).gpus


def test_healthy_gpus_get_every_fact_by_address(run, root, tmp_path):
    write_tree(LAYOUT, tmp_path / "bare", "n0")
    Sysfs(tmp_path / "bare").remove("proc")
    machine = run(tree=tmp_path / "bare")
    assert machine.sources[-1] == Source("nvml", "ok")
    from_proc = read_machine(root).gpus
    assert list(machine.gpus) == [
        msgspec.structs.replace(gpu, memory_bytes=MEMORY, mig_enabled=False) for gpu in from_proc
    ]


def test_the_command_shows_memory_and_mig_mode(run, root, inspect):
    stand_in.set_mig(root, ADDRESSES[1])
    gpus = json.loads(inspect(root, "-o", "json", **stand_in.environment(root)).stdout)["gpus"]
    assert [gpus[address]["mig_enabled"] for address in ADDRESSES] == [False, True, False]
    text = inspect(root, **stand_in.environment(root)).stdout
    assert (text.count("HBM3, 80 GiB"), text.count("MIG on")) == (3, 1)


def test_a_lost_gpu_affects_only_itself(run, root):
    stand_in.set_lost(root, ADDRESSES[1])
    machine = run()
    assert [gpu.memory_bytes for gpu in machine.gpus] == [MEMORY, None, MEMORY]
    assert machine.gpus[1] == read_machine(root).gpus[1]
    assert machine.sources[-1].status == "partial"
    assert "GPU is lost" in machine.sources[-1].detail
    assert ADDRESSES[1] in machine.sources[-1].detail


@pytest.mark.parametrize(
    ("code", "status", "reason"), [(9, "absent", "not loaded"), (18, "failed", "mismatch")]
)
def test_a_failed_start_leaves_the_gpus_as_they_were(run, root, code, status, reason):
    stand_in.set_init_error(root, code)
    machine = run()
    assert (machine.gpus, machine.sources[-1].status) == (read_machine(root).gpus, status)
    assert reason in machine.sources[-1].detail


def test_a_hang_times_out_keeps_one_thread_and_lets_the_process_exit(run, root):
    stand_in.set_hang(root, "nvml")
    machines, threads = run(
        "report([[enrich(machine, timeout_seconds=0.2) for _ in range(4)], threading.active_count()])",
        result=tuple[list[Machine], int],
    )
    first, *later = (machine.sources[-1] for machine in machines)
    assert first == Source("nvml", "failed", "NVML did not answer within 0.2 s")
    assert set(later) == {Source("nvml", "failed", "an earlier NVML call has still not returned")}
    assert (threads, machines[0].gpus) == (2, read_machine(root).gpus)


def test_nvml_is_used_again_once_the_hung_call_returns(run, root):
    stand_in.set_hang(root, "nvmlDeviceGetUUID")
    machine = run(
        "late = enrich(machine, timeout_seconds=0.2)\n"
        "stand_in.set_hang(root, None)\n"
        "[thread.join() for thread in threading.enumerate() if thread.daemon]\n"
        "report(enrich(late, timeout_seconds=60))"
    )
    assert [source for source in machine.sources if source.name == "nvml"] == [Source("nvml", "ok")]


def test_another_machines_capture_is_neither_added_to_nor_overwritten(run, tmp_path):
    write_tree(msgspec.structs.replace(LAYOUT, gpus=LAYOUT.gpus[:1]), tmp_path / "capture", "other")
    machine = run(tree=tmp_path / "capture")
    assert machine.gpus == read_machine(tmp_path / "capture").gpus
    assert "another UUID" in machine.sources[-1].detail
