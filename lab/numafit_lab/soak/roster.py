"""Every pod of the run as the API server showed it, followed through outages."""

import contextlib
import threading
import time

from msgspec import Struct
from msgspec.structs import replace

from numafit_lab.api import PODS, Api, ApiError, Json
from numafit_lab.soak.diary import Diary


class Pod(Struct, frozen=True, kw_only=True):
    """Times are those at which the soak saw it."""

    name: str
    apps: frozenset[str]
    containers: int
    """With init containers."""
    devices: frozenset[str]
    version: str = ""
    node: str | None = None
    bound_at: float | None = None
    deleted_at: float | None = None
    running: bool = False
    """At some time."""
    finished: bool = False
    failure: str | None = None
    gone: bool = False

    @property
    def terminating(self) -> bool:
        return self.deleted_at is not None


def _first_sight(stored: Json) -> Pod:
    spec = stored["spec"]
    containers = [*spec.get("initContainers", ()), *spec["containers"]]
    return Pod(
        name=stored["metadata"]["name"],
        apps=frozenset(each["name"] for each in spec["containers"]),
        containers=len(containers),
        devices=frozenset(name for each in containers for name in each["resources"]["limits"] if "/" in name),
    )


class Roster:
    def __init__(self, api: Api, diary: Diary) -> None:
        self.pods: dict[str, Pod] = {}
        self._api = api
        self._diary = diary

    def everyone(self) -> list[Pod]:
        return list(self.pods.values())

    def present(self) -> list[Pod]:
        return [pod for pod in self.everyone() if not pod.gone]

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(0.05):
            with contextlib.suppress(ApiError):
                self._follow(stop)

    def _follow(self, stop: threading.Event) -> None:
        listed = self._api.get(PODS)
        for name in self.pods.keys() - {self._see(stored) for stored in listed["items"]}:
            self.pods[name] = replace(self.pods[name], gone=True)
        version = listed["metadata"]["resourceVersion"]
        while not stop.is_set():
            # Short, so that the end of the run is noticed.
            with self._api.watch(PODS, timeout=1, resourceVersion=version) as events:
                for event in events:
                    if event["type"] == "ERROR":
                        return
                    version = event["object"]["metadata"]["resourceVersion"]
                    self._see(event["object"], gone=event["type"] == "DELETED")

    def _see(self, stored: Json, *, gone: bool = False) -> str:
        name: str = stored["metadata"]["name"]
        pod, status = self.pods.get(name) or _first_sight(stored), stored["status"]
        if not pod.node and (node := stored["spec"].get("nodeName")):
            pod = replace(pod, node=node, bound_at=time.time())
            self._diary.note(f"{name} bound to {node}", quiet=True)
        if not pod.terminating and "deletionTimestamp" in stored["metadata"]:
            pod = replace(pod, deleted_at=time.time())
        self.pods[name] = replace(
            pod,
            version=stored["metadata"]["resourceVersion"],
            running=pod.running or status["phase"] == "Running",
            finished=status["phase"] in ("Succeeded", "Failed"),
            # A pod that is deleted before it has run fails too, but with no reason.
            failure=pod.failure or (status.get("reason") if status["phase"] == "Failed" else None),
            gone=gone,
        )
        return name
