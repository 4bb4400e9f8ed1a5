"""The DevicePlugin gRPC service for one pool and one registration."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from numafit_deviceplugins.grants import OpenGrants
from numafit_deviceplugins.pool import Grant, Pool
from numafit_proto import deviceplugin_pb2 as pb
from numafit_proto import deviceplugin_pb2_grpc as rpc

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]


class Service(rpc.DevicePluginServicer):
    """No call does I/O: Allocate has no deadline, and a slow one stalls all admission on the node."""

    def __init__(
        self,
        pool: Pool,
        grants: OpenGrants,
        *,
        on_stream_end: Callable[[], None],
        on_allocate: Callable[[bool], None],
    ) -> None:
        self._pool = pool
        self._grants = grants
        self._on_stream_end = on_stream_end
        self._on_allocate = on_allocate
        self._streams: set[asyncio.Event] = set()

    def advertise(self, pool: Pool) -> None:
        if pool != self._pool:
            self._pool = pool
            for changed in self._streams:
                changed.set()

    async def GetDevicePluginOptions(self, request: pb.Empty, context: Context) -> pb.DevicePluginOptions:
        return pb.DevicePluginOptions(get_preferred_allocation_available=True)

    async def ListAndWatch(
        self, request: pb.Empty, context: Context
    ) -> AsyncIterator[pb.ListAndWatchResponse]:
        changed = asyncio.Event()
        self._streams.add(changed)
        # A generator's own clean-up does not run promptly when it is dropped at its `yield`.
        context.add_done_callback(lambda _: self._end_stream(changed))  # type: ignore[arg-type]
        while True:
            changed.clear()
            yield _device_list(self._pool)
            await changed.wait()

    def _end_stream(self, stream: asyncio.Event) -> None:
        self._streams.discard(stream)
        if not self._streams:
            self._on_stream_end()

    async def GetPreferredAllocation(
        self, request: pb.PreferredAllocationRequest, context: Context
    ) -> pb.PreferredAllocationResponse:
        response = pb.PreferredAllocationResponse()
        for container in request.container_requests:
            ids = self._pool.prefer(
                container.available_deviceIDs, container.must_include_deviceIDs, container.allocation_size
            )
            self._grants.open(self._pool.config.resource, ids)
            response.container_responses.add(deviceIDs=ids)
        return response

    async def Allocate(self, request: pb.AllocateRequest, context: Context) -> pb.AllocateResponse:
        config = self._pool.config
        response = pb.AllocateResponse()
        for container in request.container_requests:
            ids = list(container.devices_ids)
            try:
                grant = self._pool.grant(ids)
            except KeyError as error:
                self._on_allocate(False)
                log.error("grant refused: no such device", extra={"resource": config.resource, "ids": ids})
                await context.abort(grpc.StatusCode.NOT_FOUND, f"{config.resource} has no device {error}")
            self._grants.open(config.resource, ids)
            self._on_allocate(True)
            fields = {"resource": config.resource, "devices": [member.name for member in grant.members]}
            if config.mode == "shared" and len(grant.members) < len(ids):
                log.warning("granted fewer devices than units asked for", extra={**fields, "units": len(ids)})
            else:
                log.info("granted", extra=fields)
            response.container_responses.append(_container_response(grant))
        return response

    async def PreStartContainer(
        self, request: pb.PreStartContainerRequest, context: Context
    ) -> pb.PreStartContainerResponse:
        """Not asked for in our options, so the kubelet does not call it."""
        return pb.PreStartContainerResponse()


def _device_list(pool: Pool) -> pb.ListAndWatchResponse:
    response = pb.ListAndWatchResponse()
    for member in pool.members:
        # Unknown locality is no topology at all: a node of -1 would match no hint.
        topology = None if member.numa is None else pb.TopologyInfo(nodes=[pb.NUMANode(ID=member.numa)])
        for slot in member.ids:
            response.devices.add(
                ID=slot, health="Unhealthy" if member.fault else "Healthy", topology=topology
            )
    return response


def _container_response(grant: Grant) -> pb.ContainerAllocateResponse:
    devices = [pb.DeviceSpec(container_path=file, host_path=file, permissions="rw") for file in grant.files]
    return pb.ContainerAllocateResponse(envs=grant.env, devices=devices)
