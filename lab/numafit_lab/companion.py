"""The `numafit` scheduler of a lab cluster: the extender, and a stock kube-scheduler that calls it."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numafit_lab import ports
from numafit_lab.api import Json
from numafit_lab.control_plane import ControlPlane
from numafit_lab.process import Process

NAME = "numafit"


def scheduler_config(extender_url: str) -> Json:
    """As in examples/kube-scheduler.yaml."""
    verbs = {f"{verb}Verb": verb for verb in ("filter", "prioritize", "preempt", "bind")}
    entry = {"urlPrefix": extender_url, **verbs, "weight": 1, "nodeCacheCapable": True, "httpTimeout": "30s"}
    return {"percentageOfNodesToScore": 100, "extenders": [entry]}


class Companion:
    """Makes the handles; starts nothing."""

    def __init__(
        self, folder: Path, plane: ControlPlane, flags: Sequence[str], config: Mapping[str, Any]
    ) -> None:
        verbs_port, self.status_port = ports.claim(), ports.claim()
        self.url = f"http://127.0.0.1:{verbs_port}"
        command = [
            *(sys.executable, "-m", "numafit_cli", "scheduler", f"--kubeconfig={plane.extender_kubeconfig}"),
            *(f"--extender-address=127.0.0.1:{verbs_port}", f"--listen=127.0.0.1:{self.status_port}", *flags),
        ]
        self.extender = Process(
            "the extender",
            command,
            folder / "extender.log",
            lambda: ports.healthy(self.status_port, "/readyz"),
        )
        self.scheduler = plane.scheduler(NAME, {**scheduler_config(self.url), **config})

    def metric(self, name: str, **labels: str) -> float:
        return ports.metric(self.status_port, f"numafit_scheduler_{name}", **labels)

    def knows_every_node(self) -> bool:
        return not self.metric("nodes", view="no-nrt")
