"""All that `numafit explain` has to say about a group, found as the scheduler finds it."""

import enum
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import asdict, replace

from numafit_scheduler.explain import cautions, reserved
from numafit_scheduler.explain.look import Look
from numafit_scheduler.gangs import roster as rosters
from numafit_scheduler.gangs import shortfall, survey
from numafit_scheduler.gangs.group import Key
from numafit_scheduler.gangs.hierarchy import Hierarchy
from numafit_scheduler.gangs.planner import Plan, Planner
from numafit_scheduler.gangs.roster import Roster
from numafit_scheduler.gangs.survey import Survey
from numafit_scheduler.objects import PodRecord
from numafit_scheduler.settings import Settings

NOT_CHECKED = (
    "what the groups ahead will take",
    "nodes that the scheduler keeps for others",
    "what preemption would free",
    "which nodes kube-scheduler offers, as for volumes and resource claims",
)


class State(enum.StrEnum):
    FITS = "fits"
    RUNS = "runs"
    STARTING = "starting"
    FINISHED = "finished"
    NO_ROOM = "no-room"
    INCOMPLETE = "incomplete"
    INVALID = "invalid"
    FAILED = "failed"
    UNKNOWN = "unknown"


class Shortfall(shortfall.Shortfall, frozen=True):
    text: str = ""
    """As the group's event has it."""


class Place(Struct, frozen=True):
    node: str
    role: str
    pods: tuple[str, ...]
    """Members that are alike can take each other's places."""
    bound: bool
    domains: Mapping[str, str]
    """The node's value at each level that it has."""


class Gang(Struct, frozen=True):
    """Its fields are the JSON's keys."""

    kind: str
    namespace: str
    name: str
    state: State
    minimum: int | None = None
    roles: Mapping[str, int] = {}
    """The minimum of each."""
    bound: int = 0
    waiting: int = 0
    succeeded: int = 0
    failed: int = 0
    shortfalls: tuple[Shortfall, ...] = ()
    places: tuple[Place, ...] = ()
    left_out: tuple[str, ...] = ()
    """Waiting members beyond the minimum that the plan has no place for."""
    fits_when_empty: bool | None = None
    ahead: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.state in (State.FITS, State.RUNS, State.STARTING, State.FINISHED)

    def seats(self, pod: str) -> bool:
        return any(pod in place.pods for place in self.places)


def unknown(key: Key, why: str) -> Gang:
    return Gang(key.source, key.namespace, key.name, State.UNKNOWN, notes=(why,))


def of_cluster(look: Look, key: Key, settings: Settings) -> Gang:
    pods = look.members.get(key, ())
    ours = _ours(pods, settings)
    others = ", ".join(sorted({pod.scheduler for pod in pods} - {settings.scheduler_name}))
    if others and not ours:
        return unknown(key, f"its pods have the schedulerName {others}, not {settings.scheduler_name}")
    gang = judge(look, key, ours, settings)
    note = f"{len(pods) - len(ours):,} of its pods do not count, since their schedulerName is {others}"
    return replace(gang, notes=(*gang.notes, note)) if others else gang


def judge(look: Look, key: Key, pods: Sequence[PodRecord], settings: Settings) -> Gang:
    if (group := look.group(key, pods)) is None:
        return unknown(key, f"you need to list podgroups in {key.namespace}: {look.pod_groups.refusal}")
    roster = rosters.of(group, pods)
    hierarchy = Hierarchy(look.cache.facts, settings.levels, group.wishes.level)
    bound = [(pod.node or "", pod) for pod in roster.bound]
    gang = Gang(
        key.source,
        key.namespace,
        key.name,
        _settled(roster) or State.NO_ROOM,
        None if group.problem else group.minimum,
        {role.name: role.minimum for role in group.roles},
        bound=len(roster.bound),
        waiting=len(roster.waiting) + len(roster.gated),
        succeeded=len(roster.done),
        failed=len(roster.failed),
        places=tuple(_places(roster, hierarchy, bound)),
    )
    if gang.state in (State.INVALID, State.INCOMPLETE):
        return replace(gang, shortfalls=_worded(shortfall.of_members(roster)))
    if not roster.waiting:
        return gang
    gang = replace(gang, ahead=tuple(_ahead(look, roster, settings)))
    if look.pod_groups.refusal:
        gang = replace(gang, notes=("PodGroups that you may not list can be ahead of it too",))
    sorts = {(pod.traits, pod.demand) for pod in roster.waiting}
    if names := {f"{k.namespace}/{k.name}" for sort in sorts for k in look.cache.keeps.open_to(*sort)}:
        note = f"its pods may take the room that is reserved by {cautions.listed(sorted(names))}"
        gang = replace(gang, notes=(*gang.notes, note))
    view = survey.of(look.cache)
    if plan := _plan(roster, view, settings):
        queues = {slot.kind: iter(slot.kind.members) for slot in plan}
        seats = [(slot.node, next(queues[slot.kind])) for slot in plan]
        seated = {pod.uid for _, pod in seats}
        return replace(
            gang,
            state=gang.state if roster.is_placed else State.FITS,
            places=(*gang.places, *_places(roster, hierarchy, seats)),
            left_out=tuple(pod.name for pod in roster.waiting if pod.uid not in seated),
        )
    planner = Planner(
        look.cache, settings.levels, group, roster.essential() or roster.waiting[:1], roster.bound
    )
    own = {pod.uid for pod in roster.bound}
    others = (pod for book in look.cache.books.values() for uid, pod in book.pods.items() if uid not in own)
    with reserved.set_aside(look.cache):
        fits_when_empty = _plan(roster, view.without(others), settings) is not None
    return replace(
        gang,
        shortfalls=_worded(shortfall.of_room(roster, planner, view)),
        left_out=tuple(pod.name for pod in roster.waiting) if roster.is_placed else (),
        fits_when_empty=fits_when_empty,
    )


def _settled(roster: Roster) -> State | None:
    """None if it depends on a plan."""
    if roster.group.problem:
        return State.INVALID
    phase = rosters.phase(roster)
    ends = {rosters.FINISHED: State.FINISHED, rosters.FAILED: State.FAILED}
    if phase in ends:
        return ends[phase]
    if phase == rosters.RUNNING:
        return State.RUNS
    if roster.absentees():
        return State.INCOMPLETE
    if roster.is_placed and roster.bound:
        return State.STARTING
    return None if roster.waiting else State.INCOMPLETE


def _plan(roster: Roster, view: Survey, settings: Settings) -> Plan | None:
    planners = (
        Planner(view.cache, settings.levels, roster.group, pods, roster.bound) for pods in roster.choices()
    )
    return next(filter(None, (planner.plan(view) for planner in planners)), None)


def _worded(found: Sequence[shortfall.Shortfall]) -> tuple[Shortfall, ...]:
    return tuple(Shortfall(**asdict(each), text=each.message) for each in found)


def _places(roster: Roster, hierarchy: Hierarchy, seats: Sequence[tuple[str, PodRecord]]) -> Iterator[Place]:
    sharers: dict[tuple[str, str], list[PodRecord]] = {}
    for node, pod in sorted(seats, key=lambda seat: (hierarchy.path(seat[0])[:-1], len(seat[0]), seat[0])):
        sharers.setdefault((node, roster.group.role_of(pod.traits.labels)), []).append(pod)
    for (node, role), pods in sharers.items():
        values = zip(hierarchy.levels, hierarchy.path(node), strict=False)
        domains = {level: value for level, value in values if value}
        yield Place(node, role, tuple(pod.name for pod in pods), pods[0].node is not None, domains)


def _ahead(look: Look, own: Roster, settings: Settings) -> list[str]:
    """In their order. A group that lacks pods has no turn."""
    rivals = []
    for key, members in look.members.items():
        pods = _ours(members, settings)
        if key != own.group.key and any(pod.wish for pod in pods) and (group := look.group(key, pods)):
            rivals.append(rosters.of(group, pods))
    ready = [each for each in rivals if each.waiting and not shortfall.of_members(each)]
    return [str(each.group.key) for each in sorted(ready, key=lambda each: each.turn) if each.turn < own.turn]


def _ours(pods: Sequence[PodRecord], settings: Settings) -> list[PodRecord]:
    return [pod for pod in pods if pod.scheduler == settings.scheduler_name]
