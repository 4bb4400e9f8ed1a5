"""Answers the kubelet's calls for all pools, since a container may draw on several."""

import asyncio
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from numafit_deviceplugins import cdi, contents
from numafit_deviceplugins.cdi import GrantError
from numafit_deviceplugins.cgroups import CgroupError, Cgroups
from numafit_deviceplugins.contents import Grant
from numafit_deviceplugins.enforcer import Enforcer
from numafit_deviceplugins.folder import Folder, FolderError
from numafit_deviceplugins.grants import OpenGrants
from numafit_deviceplugins.ledger import Entry, Ledger, Records
from numafit_deviceplugins.pool import Pool
from numafit_proto import deviceplugin_pb2 as pb

log = logging.getLogger(__name__)


class Issuer:
    """Allocate has no deadline and a slow one stalls all admission, so it reads one file and no hardware."""

    def __init__(
        self, plugin_dir: Path, cdi_dir: Path, cgroups: Cgroups, own_variables: cdi.OwnVariables
    ) -> None:
        self.grants = OpenGrants()
        self.ledger = Ledger(plugin_dir)
        self.enforcer = Enforcer(cgroups)
        self.pools: Mapping[str, Pool] = {}
        self._specs = Folder(cdi_dir, cdi.is_ours)
        self._own_variables = own_variables
        self.cdi_problem = self._specs.problem()

    def update(self, pools: Iterable[Pool]) -> None:
        self.pools = {pool.resource: pool for pool in pools}
        self.catch_up()

    def catch_up(self) -> None:
        """For when the kubelet may have written its checkpoint."""
        try:
            self._write_specs(self._read())
        except FolderError as error:
            log.error("cannot write CDI specs", extra={"reason": str(error)})

    def prefer(self, pool: Pool, available: Iterable[str], required: Sequence[str], size: int) -> list[str]:
        self._read()
        ids = pool.prefer(available, required, size)
        self.grants.open(pool.resource, ids)
        return ids

    def allocate(self, pool: Pool, ids: Sequence[str]) -> pb.ContainerAllocateResponse:
        try:
            grant = Grant.of(pool, ids)
        except KeyError as error:
            raise GrantError(f"{pool.resource} has no device {error}") from error
        self._read()
        others = [self.pools.get(name) for name in self.grants.unrecorded() - {pool.resource}]
        self.grants.open(pool.resource, ids)
        fields = {"resource": pool.resource, "devices": [member.name for member in grant.members]}
        if pool.distinct and len(grant.members) < len(ids):
            log.warning("granted fewer devices than units asked for", extra={**fields, "units": len(ids)})
        else:
            log.info("granted", extra=fields)
        # Of two pools that set one variable the kubelet keeps either, so the later settles it through CDI.
        second = any(other and other.config.devices == pool.config.devices for other in others)
        return _answer(grant, with_cdi=second and not self.cdi_problem)

    async def pre_start(self, pool: Pool, ids: Sequence[str]) -> None:
        """Raises GrantError if the container must not start."""
        records, pools = self._read(), self.pools
        owners = records.holding(pool.resource, set(ids))
        if not owners:
            why = records.problem or "the kubelet's checkpoint has no such grant"
            raise GrantError(f"cannot tell which pod has {pool.resource} {', '.join(ids)}: {why}")
        for entry in owners:
            _check_files(entry, cdi.grant_of(entry, records.by_pod[entry.pod], pools))
        try:
            self._write_specs(records)
        except FolderError as error:
            if any(entry.answer.cdi_devices for entry in owners):
                raise GrantError(str(error)) from error
        # Two pods, if the kubelet has given a slot twice. Either may be the one that is starting.
        for uid in {entry.pod for entry in owners} if pool.limited else ():
            try:
                await asyncio.to_thread(self.enforcer.impose, uid, records, pools)
            except CgroupError as error:
                raise GrantError(f"cannot set the pod's RDMA limits: {error}") from error

    def _read(self) -> Records:
        records = self.ledger.read()
        self.grants.close_recorded(records)
        return records

    def _write_specs(self, records: Records) -> None:
        if self.pools and not records.problem and not self.cdi_problem:
            self._specs.hold(cdi.specs(records, self.pools, self._own_variables))


def _answer(grant: Grant, *, with_cdi: bool) -> pb.ContainerAllocateResponse:
    pool = grant.pool
    answer = pb.ContainerAllocateResponse()
    if not pool.joining:
        answer.envs.update({**grant.own_env, **contents.common_env([grant])})
    if not pool.joining and pool.config.inject == "specs":
        for file in grant.files:
            answer.devices.add(container_path=file, host_path=file, permissions="rw")
    if with_cdi or not answer.devices:
        answer.cdi_devices.add(name=cdi.fresh_name())
    return answer


def _check_files(entry: Entry, grant: Grant) -> None:
    """The kubelet replays its stored answer even after a reboot, when uverbs3 may be another device's."""
    stored = {device.host_path for device in entry.answer.devices if "/uverbs" in device.host_path}
    if lost := sorted(stored.difference(grant.files)):
        raise GrantError(
            f"{', '.join(lost)} no longer belongs to the pod's {entry.resource}; create the pod anew"
        )
