"""Where a group stands, from its pods alone: who is placed, who is lacking, and what phase that is."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct

from numafit_scheduler.gangs.group import Group, Key
from numafit_scheduler.gangs.podgroups import Status
from numafit_scheduler.objects import PodRecord

Rank = tuple[int, str, Key]


class Lack(Struct, frozen=True):
    role: str
    """Empty for the group's own minimum, to which every role counts."""
    needed: int
    found: int

    @property
    def subject(self) -> str:
        return f"the role {self.role}" if self.role else "the group"


class Roster(Struct, frozen=True):
    group: Group
    pods: tuple[PodRecord, ...]
    """Oldest first."""
    bound: tuple[PodRecord, ...]
    """Neither finished nor terminating."""
    done: tuple[PodRecord, ...]
    """Succeeded, in the same run of the job as the others."""
    waiting: tuple[PodRecord, ...]
    """Unbound, and ready to be scheduled."""

    @property
    def priority(self) -> int:
        """A group is no more urgent than its least member."""
        return min((pod.traits.priority for pod in (*self.bound, *self.waiting)), default=0)

    @property
    def rank(self) -> Rank:
        """The one order of groups, the same after any restart."""
        return (
            -self.priority,
            self.group.created or (self.pods[0].created if self.pods else ""),
            self.group.key,
        )

    @property
    def provisional(self) -> tuple[PodRecord, ...]:
        return tuple(pod for pod in self.bound if pod.provisional)

    @property
    def is_placed(self) -> bool:
        return not self.lacks((*self.bound, *self.done))

    @property
    def has_started(self) -> bool:
        """Kubelets have admitted its minimum, now or earlier."""
        admitted = [pod for pod in self.bound if pod.started]
        return any(not pod.provisional for pod in admitted) or not self.lacks((*admitted, *self.done))

    def lacks(self, pods: Collection[PodRecord]) -> list[Lack]:
        """The minimums that these pods do not meet."""
        found = Counter(self.group.role_of(pod.traits.labels) for pod in pods)
        lacks = [Lack(role.name, role.minimum, found[role.name]) for role in self.group.roles]
        short = [lack for lack in lacks if lack.found < lack.needed]
        total = Lack("", self.group.minimum, len(pods))
        explained = sum(lack.needed - lack.found for lack in short) >= total.needed - total.found
        return short if explained else [*short, total]

    def absentees(self) -> list[Lack]:
        """The minimums for which there are not even enough pods."""
        return self.lacks((*self.bound, *self.done, *self.waiting))

    def essential(self, candidates: Sequence[PodRecord] | None = None) -> list[PodRecord]:
        """The fewest waiting members that complete every minimum, taken in the given order."""
        placed = (*self.bound, *self.done)
        open_places = Counter(
            {lack.role: lack.needed - lack.found for lack in self.lacks(placed) if lack.role}
        )
        chosen: list[PodRecord] = []
        rest: list[PodRecord] = []
        for pod in self.waiting if candidates is None else candidates:
            role = self.group.role_of(pod.traits.labels)
            (chosen if open_places[role] > 0 else rest).append(pod)
            open_places[role] -= 1
        return chosen + rest[: max(self.group.minimum - len(placed) - len(chosen), 0)]


def of(group: Group, members: Iterable[PodRecord]) -> Roster:
    pods = tuple(sorted(members, key=lambda pod: (pod.created, len(pod.name), pod.name)))
    live = [pod for pod in pods if not (pod.finished or pod.terminating)]
    # A PodGroup can outlive a job, whose finished pods must not stand in for those of the next.
    owners = {pod.traits.owner for pod in live}
    return Roster(
        group,
        pods,
        bound=tuple(pod for pod in live if pod.node),
        done=tuple(pod for pod in pods if pod.succeeded and (not owners or pod.traits.owner in owners)),
        waiting=tuple(pod for pod in live if pod.wish and not pod.wish.spec.scheduling_gates),
    )


def status(roster: Roster, before: Status, now: str) -> Status:
    """`now` becomes the time at which scheduling began, unless there is one."""
    running = [pod for pod in roster.bound if pod.running]
    failed = sum(pod.finished and not pod.succeeded for pod in roster.pods)
    if not roster.pods and before.phase in ("Finished", "Failed"):
        return before
    owner = next((pod.traits.owner for pod in (*roster.bound, *roster.pods) if pod.traits.owner), None)
    return Status(
        _phase(roster, running, failed),
        f"{roster.group.key.namespace}/{owner.name}" if owner else None,
        len(running),
        len(roster.done),
        failed,
        before.schedule_start_time or (now if roster.bound or not roster.absentees() else None),
    )


def _phase(roster: Roster, running: Sequence[PodRecord], failed: int) -> str:
    if roster.pods and all(pod.finished for pod in roster.pods):
        return "Finished" if not roster.lacks(roster.done) else "Failed" if failed else "Pending"
    if not roster.bound:
        return "Pending"
    if not roster.lacks((*running, *roster.done)):
        return "Running"
    # Upstream's word for a group of which a part runs, and the rest has no place.
    return "Unknown" if roster.has_started and not roster.is_placed else "Scheduling"
