"""What a reading of the kubelet tells the plugins, which must not ask it while they grant."""

from collections.abc import Iterable

from numafit_agent.exporter.state import Reading, Result
from numafit_deviceplugins.ledger import Records
from numafit_deviceplugins.pool import Pool
from numafit_deviceplugins.stocktake import Outlook


def of(before: Records, reading: Reading, result: Result, aside: Iterable[Pool]) -> Outlook:
    """`before` is the checkpoint from before the List, which has every pod of it that is still active."""
    unaccounted = before.by_pod.keys() - {each.kubelet_uid for each in result.recollection.pods.values()}
    # A pod that is being admitted is listed, but not yet counted.
    listed = {
        slot
        for pod in reading.listed
        if unaccounted
        for given in pod.containers.values()
        for slot in given.devices
    }
    ended = frozenset(
        uid
        for uid in unaccounted
        if not any((entry.resource, slot) in listed for entry in before.by_pod[uid] for slot in entry.slots)
    )
    wired = {resource.name for resource in result.state.resources if resource.wiring}
    healthy = reading.allocatable.devices
    theirs = {
        p.resource: frozenset(healthy.get(p.resource, ()) if p.resource in wired else ()) for p in aside
    }
    return Outlook(ended, theirs)
