"""The pods that kubelets refused, and whether the evidence puts each beyond numafit's promise."""

import enum
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime

from msgspec import Struct

from numafit.workload import HCA
from numafit_lab.soak.containers import Container
from numafit_lab.soak.roster import Pod

_DENIAL = re.compile(
    r'^I(?P<time>\d{4} [\d:.]+) .*"Pod admission denied" .*\bpod="default/(?P<pod>[^"]+)" (?P<why>.*)', re.M
)


class Cause(enum.StrEnum):
    PLUGIN_KILLED = "bound before the Node showed that its plugin was dead"
    KUBELET_RESTARTED = "not running when a restarted kubelet admitted it, ahead of the plugins"
    DEVICE_FAILED = "bound before the NRT showed that a link was down"
    POD_ENDED = "of several containers, and another pod ended unannounced between bind and admission"


class Refusal(Struct, frozen=True):
    pod: str
    node: str
    at: float
    why: str


class Loss(Struct, frozen=True):
    """A time in which a node lacked devices. All three moments are observed, not planned."""

    cause: Cause
    node: str
    began: float
    shown: float
    """When the API server first told schedulers of it."""
    ended: float
    """When the kubelet had all devices again."""


def in_log(node: str, log: str, not_before: float) -> Iterator[Refusal]:
    """The kubelet's log also has the refusals that an outage or a deletion kept from the API server."""
    year = datetime.fromtimestamp(not_before).year
    for line in _DENIAL.finditer(log):
        at = datetime.strptime(f"{year}{line['time']}", "%Y%m%d %H:%M:%S.%f")
        if at.month < datetime.fromtimestamp(not_before).month:
            at = at.replace(year=year + 1)
        if at.timestamp() >= not_before:
            yield Refusal(line["pod"], node, at.timestamp(), line["why"])


def cause_of(
    refusal: Refusal,
    pods: Mapping[str, Pod],
    containers: Sequence[Container],
    losses: Iterable[Loss],
    lag_seconds: float,
) -> Cause | None:
    """None if the fault is ours. `lag_seconds` is how long news may take to reach the scheduler."""
    pod = pods.get(refusal.pod)
    if pod is None or pod.bound_at is None:
        return None
    here = [each for each in containers if each.node == refusal.node]
    own = [each for each in here if each.pod == pod.name]
    if pod.apps <= {each.name for each in own if each.began < refusal.at < each.ended}:
        return None
    for loss in losses:
        if (
            loss.node == refusal.node
            and loss.began <= refusal.at <= loss.ended
            and pod.bound_at <= loss.shown + lag_seconds
            and (HCA in pod.devices if loss.cause is Cause.DEVICE_FAILED else pod.devices)
        ):
            return loss.cause
    if pod.containers > 1 and not own:
        for other in here:
            if other.name in pods[other.pod].apps and pod.bound_at - lag_seconds < other.ended < refusal.at:
                announced = pods[other.pod].deleted_at
                if announced is None or announced > min(other.ended, pod.bound_at - lag_seconds):
                    return Cause.POD_ENDED
    return None
