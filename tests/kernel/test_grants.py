"""What the real containerd gives a container, and what it withholds."""

from numafit_lab.guest.rdma import PHYSICAL, VIRTUAL
from tests.kernel.workloads import container, mounting


def verbs_file(guest, name):
    return guest.run(f"grep -lx {name} /sys/class/infiniband_verbs/*/ibdev").split("/")[-2]


def test_a_pod_cannot_open_a_device_that_it_was_not_granted(guest, start_pod):
    # With every device file in sight, and all of them 0666, only the device cgroup is in the way.
    pods = {}
    for hca, inject in zip(PHYSICAL, ("specs", "cdi"), strict=True):
        app, volume = mounting(container("app", {f"rdma/{hca.name}": 1}, "grant"), "/dev/infiniband", "/all")
        pods[hca] = start_pod(f"by-{inject}", app, volumes=[volume], hostNetwork=False)
    files = {hca: verbs_file(guest, hca.name) for hca in (*PHYSICAL, *VIRTUAL)}

    for hca, pod in pods.items():
        assert pod.answer() == {
            "devices": [hca.name],
            "files": ["rdma_cm", files[hca]],
            "env": {
                f"PCIDEVICE_RDMA_{hca.name.upper()}": hca.pci,
                "NCCL_IB_HCA": f"={hca.name}",
                "UCX_NET_DEVICES": f"{hca.name}:1",
            },
            "privileged": False,
        }
        opened = {other: pod.ask(f"open_file /all/{file}") for other, file in files.items()}
        assert opened == {other: "opened" if other == hca else "EPERM" for other in files}


def test_a_container_on_two_pools_sees_the_union_unless_its_spec_says_otherwise(start_pod):
    both = {"rdma/rxe0": 1, "rdma/hca-exclusive": 1}
    pod = start_pod(
        "union",
        container("app", both, "grant"),
        container("own", both, "grant", NCCL_IB_HCA="mine"),
    )
    app, own = pod.answer(), pod.answer(container="own")

    (vf,) = (hca for hca in VIRTUAL if hca.name in app["devices"])
    assert app["devices"] == ["rxe0", vf.name]
    assert app["env"]["PCIDEVICE_RDMA_RXE0"] == PHYSICAL[0].pci
    assert app["env"]["PCIDEVICE_RDMA_HCA_EXCLUSIVE"] == vf.pci
    assert app["env"]["NCCL_IB_HCA"] in (f"=rxe0,{vf.name}", f"={vf.name},rxe0")
    assert sorted(app["env"]["UCX_NET_DEVICES"].split(",")) == ["rxe0:1", f"{vf.name}:1"]
    (other,) = set(VIRTUAL) - {vf}
    assert own["env"]["NCCL_IB_HCA"] == "mine"
    assert sorted(own["env"]["UCX_NET_DEVICES"].split(",")) == ["rxe0:1", f"{other.name}:1"]


def test_two_pods_exchange_rdma_traffic(guest, start_pod):
    def received():
        counters = " ".join(f"{hca.name}/ports/1/hw_counters/rcvd_pkts" for hca in PHYSICAL)
        return [int(count) for count in guest.run(f"cd /sys/class/infiniband; cat {counters}").split()]

    # Each takes the first device that it can open. GID 1 is the IPv4 address.
    pingpong = ["ibv_rc_pingpong", "--gid-idx=1", "--iters=20", "--size=4096", "--events", "--chk"]
    before = received()
    server = start_pod("server", container("app", {"rdma/rxe0": 1}, command=pingpong))
    guest.wait_for(lambda: guest.run("ss -Hltn sport 18515"), "the server to listen")
    client = start_pod("client", container("app", {"rdma/rxe1": 1}, command=[*pingpong, "127.0.0.1"]))

    for pod in (client, server):
        ended = guest.wait_for(lambda pod=pod: pod.status()["state"]["terminated"], f"{pod.name} to end")
        assert ended["exitCode"] == 0
        output = "\n".join(pod.log())
        assert f"{2 * 20 * 4096} bytes in" in output
        assert "invalid data" not in output
    assert all(now >= earlier + 20 for now, earlier in zip(received(), before, strict=True))
