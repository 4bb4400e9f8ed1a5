"""Keeps pods' RDMA limits in force, and reads how much of them is used. Every method blocks."""

import contextlib
import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from numafit_deviceplugins import cgroups, limits
from numafit_deviceplugins.cgroups import CgroupError, Cgroups
from numafit_deviceplugins.config import UNLIMITED
from numafit_deviceplugins.ledger import Records
from numafit_deviceplugins.limits import Amounts
from numafit_deviceplugins.pool import Pool

log = logging.getLogger(__name__)

Parts = Mapping[str, Mapping[str, Amounts]]


class Use(Struct):
    """Of one kind of resource on one HCA, by the pods of one pool."""

    used: float = 0
    limit: int = 0
    fullest: float = 0
    """The share of its own limit that the pod nearest to it uses."""


class Enforcer:
    def __init__(self, tree: Cgroups) -> None:
        self._tree = tree
        self.outcomes: Counter[str] = Counter()

    def impose(self, uid: str, records: Records, pools: Mapping[str, Pool]) -> None:
        """Raises CgroupError unless the pod's limits are in force afterwards."""
        try:
            self._tree.impose(uid, _totals(limits.of_pod(records.by_pod[uid], pools)))
        except CgroupError:
            self.outcomes["failed"] += 1
            raise
        self.outcomes["set"] += 1

    def restore(self, records: Records, pools: Mapping[str, Pool]) -> list[str]:
        """The kernel forgets a device's limits when it is removed. Returns what could not be put right."""
        problems = []
        for uid, cgroup, parts in self._limited_pods(records, pools):
            try:
                if devices := self._tree.mend(cgroup, _totals(parts)):
                    self.outcomes["restored"] += 1
                    log.info("limits restored", extra={"pod": uid, "devices": devices})
            except CgroupError as error:
                if os.path.isdir(cgroup):
                    self.outcomes["failed"] += 1
                    problems.append(str(error))
        return problems

    def use(self, records: Records, pools: Mapping[str, Pool]) -> dict[tuple[str, str, str], Use]:
        """By resource, RDMA name and kind. A pod in two pools of an HCA counts in each by its limit there."""
        uses = {
            (pool.resource, hca.name, kind): Use()
            for pool in pools.values()
            if pool.limited
            for member in pool.members
            for hca in member.hcas
            for kind in Amounts.__struct_fields__
        }
        for _, cgroup, parts in self._limited_pods(records, pools):
            with contextlib.suppress(CgroupError):
                _add_pod(uses, parts, cgroups.read(cgroup / "rdma.current"))
        return uses

    def _limited_pods(self, records: Records, pools: Mapping[str, Pool]) -> Iterator[tuple[str, Path, Parts]]:
        for uid, entries in records.by_pod.items() if not self._tree.problem else ():
            # A pod with no cgroup has ended, or is yet to come to PreStartContainer.
            if (parts := limits.of_pod(entries, pools)) and (cgroup := self._tree.find(uid)):
                yield uid, cgroup, parts


def _totals(parts: Parts) -> dict[str, Amounts]:
    return {hca: limits.total(by_pool.values()) for hca, by_pool in parts.items()}


def _add_pod(uses: Mapping[tuple[str, str, str], Use], parts: Parts, current: Mapping[str, Amounts]) -> None:
    for hca, whole in _totals(parts).items():
        for kind in Amounts.__struct_fields__:
            if (limit := getattr(whole, kind)) == UNLIMITED:
                continue
            share = getattr(current.get(hca, Amounts()), kind) / limit
            for resource, part in parts[hca].items():
                use = uses[resource, hca, kind]
                use.used += share * getattr(part, kind)
                use.limit += getattr(part, kind)
                use.fullest = max(use.fullest, share)
