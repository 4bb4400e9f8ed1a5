"""Pools as an operator describes them: a resource name, a selector and a mode."""

import itertools
import re
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

# A RoCE port's GID table can be as small as 128 entries, of which each pod's interface takes two.
DEFAULT_SLOTS = 63

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_RESOURCE_NAME = re.compile(
    rf"(?=.{{1,244}}/){_LABEL}(\.{_LABEL})*/[A-Za-z0-9]([-\w.]{{0,61}}[A-Za-z0-9])?", re.A
)


class Selector(Struct, frozen=True, rename="camel"):
    function: Literal["physical", "virtual", "any"] = "any"


class PoolConfig(Struct, frozen=True, rename="camel"):
    resource: str
    devices: Literal["rdma", "gpu"]
    mode: Literal["exclusive", "shared", "all"] = "exclusive"
    # The kubelet takes the whole list of slots in one message of at most 4 MiB.
    slots: Annotated[int, Meta(ge=1, le=2000)] | None = None
    select: Selector = Selector()

    def __post_init__(self) -> None:
        name = self.resource
        if not _RESOURCE_NAME.fullmatch(name) or "kubernetes.io/" in name or name.startswith("requests."):
            raise ValueError(f"resource: {name!r} is not an extended resource name such as 'rdma/hca'")
        if self.mode == "exclusive" and self.slots is not None:
            raise ValueError("slots: an exclusive pool has no slots; remove the key, or set `mode: shared`")
        if self.devices == "gpu" and self.mode != "exclusive":
            raise ValueError(f"mode: GPUs cannot be {self.mode!r}; expected 'exclusive'")

    @property
    def slot_count(self) -> int:
        return 1 if self.mode == "exclusive" else self.slots or DEFAULT_SLOTS


DEFAULT_POOLS = (
    PoolConfig("rdma/hca", "rdma", "shared", select=Selector("physical")),
    PoolConfig("rdma/hca-all", "rdma", "all", select=Selector("physical")),
    PoolConfig("rdma/hca-exclusive", "rdma", "exclusive", select=Selector("virtual")),
    PoolConfig("nvidia.com/gpu", "gpu", "exclusive"),
)


def address_variable(resource: str) -> str:
    """The environment variable that tells a container the PCI addresses of its grant."""
    return "PCIDEVICE_" + re.sub("[^A-Z0-9]", "_", resource.upper())


def check_together(pools: Sequence[PoolConfig]) -> None:
    """Raises ValueError if two pools clash. The kubelet counts each resource alone, and would not notice."""
    for first, second in itertools.combinations(pools, 2):
        both = f"{first.resource!r} and {second.resource!r}"
        if first.resource == second.resource:
            raise ValueError(f"pools: the resource {first.resource!r} is given twice")
        if (variable := address_variable(first.resource)) == address_variable(second.resource):
            raise ValueError(f"pools: {both} would both set {variable}; rename one")
        apart = {first.select.function, second.select.function} == {"physical", "virtual"}
        if first.devices == second.devices and "exclusive" in (first.mode, second.mode) and not apart:
            raise ValueError(
                f"pools: {both} select the same devices, but an exclusive device has only one pool"
            )
