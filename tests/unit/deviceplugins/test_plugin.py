"""The plugin over real sockets against a stand-in, for what a kubelet cannot be made to do."""

import asyncio
import tempfile
from pathlib import Path

import grpc
import pytest

from numafit_deviceplugins import sockets
from numafit_deviceplugins.config import PoolConfig
from numafit_deviceplugins.plugin import Phase, Plugin
from numafit_deviceplugins.pool import Member, Pool
from numafit_proto import deviceplugin_pb2 as pb
from numafit_proto import deviceplugin_pb2_grpc as rpc
from tests.unit.deviceplugins.issuers import issuer

POOL = Pool(
    PoolConfig("a.io/hca", "rdma"),
    (Member("x", ("x",), 0, ("0000:01:00.0",), ("/dev/x",)), Member("y", ("y",), None, (), (), fault="down")),
)


class Kubelet(rpc.RegistrationServicer):
    def __init__(self, directory):
        self.directory = directory
        self.refusals = 0
        self.endpoints = asyncio.Queue()

    async def Register(self, request, context):
        if self.refusals:
            self.refusals -= 1
            await context.abort(grpc.StatusCode.UNKNOWN, "not today")
        self.endpoints.put_nowait(self.directory / request.endpoint)
        return pb.Empty()

    async def next_plugin(self):
        return rpc.DevicePluginStub(sockets.channel(await self.endpoints.get()))


@pytest.fixture
async def kubelet():
    # pytest's own folders are too long for a socket's path.
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        kubelet = Kubelet(Path(name))
        server = grpc.aio.server()
        rpc.add_RegistrationServicer_to_server(kubelet, server)
        server.add_insecure_port(f"unix:{name}/kubelet.sock")
        await server.start()
        yield kubelet
        await server.stop(None)


@pytest.fixture
async def start(tmp_path):
    tasks = []

    async def never(resource):
        return False

    def start(directory, pool=POOL, on_change=lambda: None):
        start.issuer = issuer(directory, tmp_path)
        plugin = Plugin(pool, directory, start.issuer, is_served=never, on_change=on_change)
        tasks.append(asyncio.create_task(plugin.run()))
        return plugin

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_each_lost_stream_brings_a_new_registration_and_the_full_list(kubelet, start):
    start(kubelet.directory)
    for _ in range(3):
        stream = (await kubelet.next_plugin()).ListAndWatch(pb.Empty())
        devices = (await stream.read()).devices
        assert [(d.ID, d.health, d.HasField("topology"), len(d.topology.nodes)) for d in devices] == [
            ("x", "Healthy", True, 1),
            ("y", "Unhealthy", False, 0),
        ]
        stream.cancel()


async def test_a_refused_registration_is_tried_again(kubelet, start):
    kubelet.refusals = 2
    start(kubelet.directory)
    endpoint = await kubelet.endpoints.get()
    assert (kubelet.refusals, list(kubelet.directory.glob("numafit-*"))) == (0, [endpoint])


async def test_an_empty_pool_registers_only_once_it_has_a_device(kubelet, start):
    plugin = start(kubelet.directory, Pool(POOL.config))
    await asyncio.sleep(0)
    assert (plugin.phase, list(kubelet.directory.glob("numafit-*"))) == (Phase.EMPTY, [])
    plugin.update(POOL)
    assert len((await (await kubelet.next_plugin()).ListAndWatch(pb.Empty()).read()).devices) == 2


async def test_allocate_opens_a_grant_and_names_a_device_that_has_gone(kubelet, start):
    start(kubelet.directory)
    grants = start.issuer.grants
    stub = await kubelet.next_plugin()

    with pytest.raises(grpc.aio.AioRpcError, match=r"a\.io/hca has no device"):
        await stub.Allocate(pb.AllocateRequest(container_requests=[{"devices_ids": ["gone"]}]))
    assert not grants
    response = await stub.Allocate(pb.AllocateRequest(container_requests=[{"devices_ids": ["x"]}]))

    assert grants
    assert response.container_responses[0].envs == {"PCIDEVICE_A_IO_HCA": "0000:01:00.0"}


@pytest.mark.parametrize(
    ("directory", "reason"), [("/tmp/no-such-kubelet", "No such file"), ("/" + "d" * 100, "too long")]
)
async def test_it_says_what_it_is_waiting_for(start, directory, reason):
    changed = asyncio.Event()
    plugin = start(Path(directory), on_change=changed.set)
    await changed.wait()
    assert plugin.phase is Phase.WAITING
    assert reason in plugin.detail


async def test_clearing_abandoned_sockets_spares_a_living_twin(kubelet, start):
    start(kubelet.directory)
    living = await kubelet.endpoints.get()
    (kubelet.directory / "numafit-gpu-000000.sock").touch()
    sockets.remove_abandoned(kubelet.directory)
    assert list(kubelet.directory.glob("numafit-*")) == [living]
