"""What is checked on more than one guest."""

from numafit_lab.guest.rdma import PHYSICAL
from tests.kernel.workloads import container, remove

# It takes the first device that it can open. GID 1 is the IPv4 address.
PINGPONG = ["ibv_rc_pingpong", "--gid-idx=1", "--iters=20", "--size=4096", "--events", "--chk"]


def limits_bind_one_pod_and_spare_its_neighbour(start_pod):
    greedy = start_pod("greedy", container("app", {"rdma/rxe0": 1}, "take_objects"))
    # Guaranteed where the other is BestEffort, so its cgroup is on another level.
    limits = {"rdma/rxe0": 1, "cpu": "900m", "memory": "128Mi"}
    neighbour = start_pod("neighbour", container("app", limits, "grant"))
    assert not neighbour.answer()["privileged"]

    assert greedy.answer() == {"rxe0": [6, "EAGAIN"]}
    assert neighbour.ask("objects") == {"rxe0": [6, "EAGAIN"]}

    greedy.ask("release")
    assert greedy.ask("take_handles") == {"rxe0": [2, "EAGAIN"]}
    assert neighbour.ask("take_handles") == {"rxe0": [2, "EAGAIN"]}
    return greedy, neighbour


def the_kernel_survives_removing_the_devices_after(guest, *pods):
    remove(*pods)
    for hca in PHYSICAL:
        guest.run(f"rdma link del {hca.name}; {hca.add_command}")


def listening_server(start_pod):
    """It has made its queue pair by now."""
    server = start_pod("server", container("app", {"rdma/rxe0": 1}, command=PINGPONG))
    server.guest.wait_for(lambda: server.guest.run("ss -Hltn sport 18515"), "the server to listen")
    return server


def a_client_exchanges_traffic_with(server, start_pod):
    guest = server.guest

    def received():
        counters = " ".join(f"{hca.name}/ports/1/hw_counters/rcvd_pkts" for hca in PHYSICAL)
        return [int(count) for count in guest.run(f"cd /sys/class/infiniband; cat {counters}").split()]

    before = received()
    client = start_pod("client", container("app", {"rdma/rxe1": 1}, command=[*PINGPONG, "127.0.0.1"]))

    for pod in (client, server):
        ended = guest.wait_for(lambda pod=pod: pod.status()["state"]["terminated"], f"{pod.name} to end")
        assert ended["exitCode"] == 0
        output = "\n".join(pod.log())
        assert f"{2 * 20 * 4096} bytes in" in output
        assert "invalid data" not in output
    assert all(now >= earlier + 20 for now, earlier in zip(received(), before, strict=True))
    return client
