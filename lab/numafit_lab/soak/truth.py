"""Compares a node's NRT with its kubelet's own answer, using none of the agent's code."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping

from numafit import quantity
from numafit.nrt import fingerprint
from numafit_lab.api import Json
from numafit_lab.node import Node
from numafit_lab.waiting import NotReadyError
from numafit_proto import podresources_pb2 as pb

Amounts = Counter[tuple[int, str]]
"""By zone and resource."""


def device_counts(node: Node) -> dict[str, int]:
    """Healthy ones, as the kubelet has them."""
    return {resource: len(ids) for resource, ids in node.device_ids().items()}


def require_agreement(node: Node, devices: Mapping[str, int]) -> bool:
    """Raises NotReadyError with the difference. The kubelet must have `devices`, so that an NRT and a kubelet
    that have both lost a plugin do not pass.
    """
    nrt, allocatable = node.nrt(), node.allocatable()
    found = Counter(resource for resource, _ in {unit[1:] for unit in _device_units([allocatable])})
    if found != devices:
        raise NotReadyError(f"the kubelet of {node.name} has {dict(found)}, not {dict(devices)}")
    listed = node.pod_resources().pod_resources
    holders = [container for pod in listed for container in pod.containers]
    for column, taken in (("allocatable", []), ("available", holders)):
        shown, true = _column(nrt, column), _left(node, allocatable, taken)
        if differing := {key: (shown[key], true[key]) for key in {*shown, *true} if shown[key] != true[key]}:
            raise NotReadyError(f"{column} on {node.name}, by its NRT and by its kubelet: {differing}")
    attributes = {each["name"]: each["value"] for each in nrt["attributes"]}
    if attributes["nodeTopologyPodsFingerprint"] != fingerprint.of((p.namespace, p.name) for p in listed):
        raise NotReadyError(f"the NRT of {node.name} has other pods than its kubelet")
    if gaps := json.loads(attributes["numafit.io/gaps"]):
        raise NotReadyError(f"the NRT of {node.name} has gaps: {gaps}")
    return True


def _column(nrt: Json, column: str) -> Amounts:
    return Counter(
        {
            (int(zone["name"].removeprefix("node-")), each["name"]): int(quantity.parse(each[column]))
            for zone in nrt["zones"]
            for each in zone.get("resources", ())
        }
    )


def _left(
    node: Node, allocatable: pb.AllocatableResourcesResponse, taken: list[pb.ContainerResources]
) -> Amounts:
    """CPUs and devices are sets, since a pod may hold a device that is no longer allocatable."""
    zone_of = {cpu: numa.id for numa in node.machine.numa for cpu in numa.cpus}
    cpus = set(allocatable.cpu_ids).difference(*(each.cpu_ids for each in taken))
    left = Counter((zone_of[cpu], "cpu") for cpu in cpus)
    devices = _device_units([allocatable]) - _device_units(taken)
    left.update((zone, resource) for zone, resource, _ in devices if zone is not None)
    for sign, blocks in ((1, allocatable.memory), *((-1, each.memory) for each in taken)):
        for block in blocks:
            left[block.topology.nodes[0].ID, block.memory_type] += sign * block.size
    return left


def _device_units(
    holders: Iterable[pb.AllocatableResourcesResponse | pb.ContainerResources],
) -> set[tuple[int | None, str, str]]:
    return {
        (zone, entry.resource_name, device)
        for holder in holders
        for entry in holder.devices
        for device in entry.device_ids
        for zone in [each.ID for each in entry.topology.nodes] or [None]
    }
