"""What is checked on every cgroup set-up."""

from numafit_lab.guest.rdma import PHYSICAL
from tests.kernel.workloads import container, remove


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
