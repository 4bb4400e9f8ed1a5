"""Which pods would have to go before a group fits. Nothing here evicts anyone."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from msgspec import Struct

from numafit import selectors
from numafit.selectors import Selector
from numafit_scheduler.gangs.planner import Plan, Planner
from numafit_scheduler.gangs.survey import Survey
from numafit_scheduler.objects import PodRecord

# As many as kube-scheduler's own preemption compares.
_NODES_COMPARED = 100
# In nodes looked at. Past it, a victim is spared only if the plan can stay as it is.
_REPLANNING = 20_000
_BUDGET_ROUNDS = 4


class Budget(Struct, frozen=True):
    """A PodDisruptionBudget."""

    namespace: str
    name: str
    selector: Selector
    allowed: int

    def covers(self, pod: PodRecord) -> bool:
        return pod.namespace == self.namespace and selectors.selects(self.selector, pod.traits.labels)


class Unit(Struct, frozen=True, eq=False):
    """Pods that go together or not at all."""

    pods: Sequence[PodRecord]
    priority: int
    charges: Mapping[Budget, int] = {}

    @property
    def importance(self) -> tuple[int, int, int]:
        """After priority, more pods count for more, and then the work that is lost with older ones."""
        born = min(pod.created for pod in self.pods)
        return self.priority, len(self.pods), -int("".join(filter(str.isdecimal, born)) or 0)


class Clearance(Struct, frozen=True):
    plan: Plan
    units: Sequence[Unit] = ()

    @property
    def pods(self) -> list[PodRecord]:
        return _pods(self.units)

    @property
    def harm(self) -> tuple[int, int, int]:
        priorities = [unit.priority for unit in self.units for _ in unit.pods]
        return max(priorities, default=-(2**31)), len(priorities), sum(priorities)


def below(view: Survey, priority: int, spared: Hashable, budgets: Sequence[Budget]) -> list[Unit]:
    """What a group of this priority may evict. `spared` is its own key."""
    gangs: dict[Hashable, list[PodRecord]] = {}
    for name in view.cache.books:
        for pod in view.residents(name):
            gangs.setdefault(pod.member.key if pod.member else pod.uid, []).append(pod)
    gangs.pop(spared, None)
    by_namespace: dict[str, list[Budget]] = {}
    for budget in budgets:
        by_namespace.setdefault(budget.namespace, []).append(budget)
    units = []
    for pods in gangs.values():
        # A gang is as important as its most important member, since it cannot run without that one either.
        highest = max([pod.traits.priority for pod in pods])
        if highest < priority and not any(map(_is_static, pods)):
            own = by_namespace.get(pods[0].namespace, ())
            # A pod that is not running yet may always be evicted.
            charges = Counter(b for pod in pods if pod.running for b in own if b.covers(pod)) if own else {}
            if all(count <= budget.allowed for budget, count in charges.items()):
                units.append(Unit(pods, highest, charges))
    return units


def passing(view: Survey, spared: Hashable) -> list[Unit]:
    """What a group can wait for. Pods that end by themselves come first; a node's own never go."""
    pods = (pod for name in view.names for pod in view.residents(name))
    return [
        Unit([pod], int(pod.traits.restarts))
        for pod in pods
        if not (pod.member and pod.member.key == spared)
        and not (pod.traits.owner and pod.traits.owner.kind in ("DaemonSet", "Node"))
    ]


def find(planner: Planner, view: Survey, units: Sequence[Unit]) -> Clearance | None:
    """A whole plan, and the least important units that make room for it, of which none can be spared."""
    if plan := planner.plan(view):
        return Clearance(plan)
    if len(planner.kinds) == 1 and len(planner.kinds[0].members) == 1:
        return _for_one(planner, view, units)
    usable = {name for room in planner.rooms(view).values() for name in room}
    return _within_budgets(units, lambda left: _for_many(planner, view, left, usable))


def _for_one(planner: Planner, view: Survey, units: Sequence[Unit]) -> Clearance | None:
    on_node: dict[str, list[Unit]] = {}
    for unit in units:
        for name in {pod.node or "" for pod in unit.pods}:
            on_node.setdefault(name, []).append(unit)
    roomy = planner.rooms(view.without(_pods(units)).within([n for n in view.names if n in on_node]))

    def hope(name: str) -> tuple[int, int, str]:
        return min(unit.priority for unit in on_node[name]), len(_pods(on_node[name])), name

    def on(name: str) -> Clearance | None:
        here = view.within([name])
        return _within_budgets(on_node[name], lambda left: _trimmed(planner, here, left))

    found = filter(None, map(on, sorted(roomy[planner.kinds[0]], key=hope)))
    return min(itertools.islice(found, _NODES_COMPARED), key=lambda each: each.harm, default=None)


def _for_many(planner: Planner, view: Survey, units: Sequence[Unit], usable: set[str]) -> Clearance | None:
    def attempt(highest: int) -> Plan | None:
        chosen = [unit for unit in units if unit.priority <= highest]
        tolls: Counter[str] = Counter()
        for unit in chosen:
            tolls.update(dict.fromkeys((pod.node or "" for pod in unit.pods), len(unit.pods)))
        return planner.plan(view.without(_pods(chosen)), tolls=tolls)

    priorities = sorted({unit.priority for unit in units})
    if not (priorities and (last := attempt(priorities[-1]))):
        return None
    for highest in priorities:
        if plan := last if highest == priorities[-1] else attempt(highest):
            nodes = {slot.node for slot in plan}
            hit = [u for u in units if u.priority <= highest and any(pod.node in nodes for pod in u.pods)]
            # A victim gang also leaves room on other nodes, which may spare someone else.
            freed = {pod.node for pod in _pods(hit)}
            near = [name for name in view.names if name in nodes or name in usable or name in freed]
            if found := _trimmed(planner, view.within(near), hit):
                return found
    return None


def _trimmed(planner: Planner, view: Survey, units: Sequence[Unit]) -> Clearance | None:
    """Takes all the units away, and then gives back each that can be spared, the most important first."""
    if (plan := planner.plan(view.without(_pods(units)), tolls={})) is None:
        return None
    victims = dict.fromkeys(sorted(units, key=lambda unit: unit.importance, reverse=True))
    effort = 0
    for unit in list(victims):
        if (effort := effort + len(view.names) + len(victims)) <= _REPLANNING:
            trial = view.without(_pods(other for other in victims if other is not unit))
            shorter = planner.plan(trial, tolls={})
        else:
            shorter = plan if _stands(planner, view, plan, victims, unit) else None
        if shorter:
            plan = shorter
            del victims[unit]
    # The quick check sees one node at a time, and nobody is evicted on that alone.
    return Clearance(plan, list(victims)) if planner.replay(view.without(_pods(victims)), plan) else None


def _stands(planner: Planner, view: Survey, plan: Plan, victims: Iterable[Unit], spared: Unit) -> bool:
    nodes = {pod.node for pod in spared.pods}
    gone = (pod for unit in victims if unit is not spared for pod in unit.pods if pod.node in nodes)
    return planner.replay(view.without(gone), (slot for slot in plan if slot.node in nodes))


def _within_budgets(
    units: Sequence[Unit], search: Callable[[Sequence[Unit]], Clearance | None]
) -> Clearance | None:
    """Searches again without the victims that overdraw a budget, and at last with none that could."""
    for _ in range(_BUDGET_ROUNDS):
        found = search(units)
        if not (found and (excess := _overdrawn(found.units))):
            return found
        units = [unit for unit in units if unit not in excess]
    excess = _overdrawn(units)
    return search([unit for unit in units if unit not in excess])


def _overdrawn(units: Sequence[Unit]) -> set[Unit]:
    spent: Counter[Budget] = Counter()
    excess = set()
    for unit in sorted((unit for unit in units if unit.charges), key=lambda unit: unit.importance):
        if any(spent[budget] + count > budget.allowed for budget, count in unit.charges.items()):
            excess.add(unit)
        else:
            spent.update(unit.charges)
    return excess


def _pods(units: Iterable[Unit]) -> list[PodRecord]:
    return [pod for unit in units for pod in unit.pods]


def _is_static(pod: PodRecord) -> bool:
    """Deleting its mirror would free nothing."""
    return bool(pod.traits.owner and pod.traits.owner.kind == "Node")
