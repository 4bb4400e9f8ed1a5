"""Why a group waits: which role falls short, and by how much. Events and `numafit explain` both say this."""

import itertools
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from numafit import eligibility
from numafit_scheduler.gangs.draft import Draft
from numafit_scheduler.gangs.kinds import Kind
from numafit_scheduler.gangs.planner import Planner
from numafit_scheduler.gangs.roster import Roster
from numafit_scheduler.gangs.survey import Survey

_NODES_ASKED = 200


class Shortfall(Struct, frozen=True):
    role: str
    """Empty for the group as a whole."""
    needed: int
    found: int
    """Members that exist or, if enough do, that have a place."""
    cause: str

    @property
    def message(self) -> str:
        subject = f"the role {self.role}" if self.role else "the group"
        if self.found >= self.needed:
            return self.cause
        return f"{subject} is {self.needed - self.found:,} short of {self.needed:,}: {self.cause}"


def of_members(roster: Roster) -> list[Shortfall]:
    """What is amiss before any node is looked at."""
    if roster.group.problem:
        return [Shortfall("", 0, 0, roster.group.problem)]
    return [
        Shortfall(lack.role, lack.needed, lack.found, f"only {lack.found:,} of its pods can be scheduled yet")
        for lack in roster.absentees()
    ]


def of_room(roster: Roster, planner: Planner, view: Survey) -> list[Shortfall]:
    """For a planner that has found no plan."""
    if lack := planner.lack(view):
        return [Shortfall("", 0, 0, lack)]
    draft, names = planner.nearest(view)
    placed = Counter(slot.kind for slot in draft.slots)
    stuck = [kind for kind in planner.kinds if placed[kind] < len(kind.members)]
    lucky = [pod for kind in planner.kinds for pod in kind.members[: placed[kind]]]
    wishes, found = planner.wishes, []
    scope = f" in one {wishes.level}" if wishes.required and not wishes.spread else ""
    for each in roster.lacks((*roster.bound, *roster.done, *lucky)) if stuck else ():
        kind = next((kind for kind in stuck if kind.role == each.role), stuck[0])
        cause = (
            f"room for {each.found:,}{scope}; for the next, {_obstacle(planner, view, draft, kind, names)}"
        )
        found.append(Shortfall(each.role, each.needed, each.found, cause))
    if stuck and not found:
        cause = _obstacle(planner, view, draft, stuck[0], names)
        return [Shortfall("", 0, 0, f"a member beyond the minimum has no place: {cause}")]
    return found or [Shortfall("", 0, 0, "no order was found in which its members all fit")]


def _obstacle(planner: Planner, view: Survey, draft: Draft, kind: Kind, tried: Sequence[str]) -> str:
    """On the node that comes closest: one whose sums would allow the member, or else the commonest cause."""
    facts, demand = view.cache.facts, kind.demand
    names = dict.fromkeys((*tried, *sorted(view.names)))
    allowed = (name for name in names if not planner.excludes(view, kind, name))
    used: dict[str, list[Kind]] = {}
    for slot in draft.slots:
        used.setdefault(slot.node, []).append(slot.kind)
    lacks: dict[str | None, list[tuple[int, str]]] = {}
    for name in itertools.islice(allowed, _NODES_ASKED):
        requested = eligibility.summed(each.demand for each in used.get(name, ()))
        requested.update(view.requested(name))
        if (lack := eligibility.eligible(kind.spec, demand, facts[name], requested)) is None:
            if objection := draft.place(kind, name):
                return objection
            return "no order was found in which it fits beside the others"
        resource = lack.resource or ""
        free = facts[name].allocatable.get(resource, 0) - requested[resource]
        lacks.setdefault(resource, []).append((free, lack.problem))
    if lacks:
        commonest = sorted(lacks.values(), key=len)[-1]
        return max(commonest)[1].replace("the node has", "no node has more than")
    if len(view.names) < len(facts):
        return "the nodes are kept for a group or pod ahead of it"
    excuses = (eligibility.excluded(kind.spec, facts[name]) for name in names)
    return next(
        (f"no node will do; on one, {each.problem}" for each in excuses if each), "there are no nodes"
    )
