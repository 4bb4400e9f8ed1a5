"""kube-scheduler's rules between pods, for members that it cannot see because they are not bound yet."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from numafit import eligibility
from numafit.eligibility import NodeFacts
from numafit_scheduler.cache import Cache
from numafit_scheduler.gangs.kinds import Kind
from numafit_scheduler.objects import PodRecord
from numafit_scheduler.traits import Spread, Term, Traits

_Domain = tuple[str, str]
"""A node label and one of its values."""


class Census:
    """The bound pods that bear on where these kinds may go. For most groups there are none."""

    def __init__(self, cache: Cache, kinds: Sequence[Kind]) -> None:
        self.facts = cache.facts
        self.kinds = kinds
        terms = {term for kind in kinds for term in kind.terms}
        everyone = (pod for book in cache.books.values() for pod in book.pods.values()) if terms else ()
        # Replicas share their traits.
        is_met = functools.cache(lambda traits: any(term.covers(traits) for term in terms))
        found = {pod.uid: pod for pod in everyone if is_met(pod.traits)}
        for uid, pod in cache.repellers.items():
            if any(term.covers(kind.traits) for term in pod.traits.repels for kind in kinds):
                found[uid] = pod
        self.pods: dict[str, PodRecord] = {uid: pod for uid, pod in found.items() if pod.node in self.facts}
        self.is_idle = not (terms or found)
        self.spread_over = {kind: self._spread_over(kind) for kind in kinds if kind.spreads}

    def _spread_over(self, kind: Kind) -> dict[str, NodeFacts]:
        """By default a spread counts the nodes that the pod selects, tainted or not."""
        return {
            name: node
            for name, node in self.facts.items()
            if all(each.term.key in node.labels for each in kind.spreads)
            and not eligibility.excluded(kind.spec, replace(node, taints=()))
        }


class Neighbours:
    """Each kind's view of who is where, as a plan grows."""

    def __init__(self, census: Census, absent: Mapping[str, frozenset[str]]) -> None:
        self._census = census
        self._barred: dict[Kind, dict[str, set[str]]] = {kind: {} for kind in census.kinds}
        self._company: dict[Kind, set[_Domain]] = {kind: set() for kind in census.kinds}
        self._counts: dict[tuple[Kind, Spread], Counter[str]] = {}
        self._least: dict[tuple[Kind, Spread], int] = {}
        for kind, nodes in census.spread_over.items():
            for each in kind.spreads:
                self._counts[kind, each] = Counter({n.labels[each.term.key]: 0 for n in nodes.values()})
        for pod in census.pods.values():
            if pod.node and pod.uid not in absent.get(pod.node, ()):
                self.add(pod.traits, census.facts[pod.node], spreads=not pod.terminating)

    def add(self, pod: Traits, node: NodeFacts, *, spreads: bool = True) -> None:
        for kind in () if self._census.is_idle else self._census.kinds:
            ours = (term for term in kind.traits.repels if term.covers(pod))
            theirs = (term for term in pod.repels if term.covers(kind.traits))
            for key, value in _domains((*ours, *theirs), node):
                self._barred[kind].setdefault(key, set()).add(value)
            if all(term.covers(pod) for term in kind.attracts):
                self._company[kind].update(_domains(kind.attracts, node))
            for each in kind.spreads if spreads else ():
                if each.term.covers(pod) and node.name in self._census.spread_over[kind]:
                    self._counts[kind, each][node.labels[each.term.key]] += 1

    def objection(self, kind: Kind, node: NodeFacts) -> str | None:
        """None too for a kind that the census was not taken for."""
        if kind not in self._barred:
            return None
        for key, values in self._barred[kind].items():
            if node.labels.get(key) in values:
                return f"pod anti-affinity rules out its {key}"
        if kind.attracts:
            domains, company = _domains(kind.attracts, node), self._company[kind]
            # The first of a kind that seeks its own may go anywhere.
            is_first = not company and all(term.covers(kind.traits) for term in kind.attracts)
            if len(domains) < len(kind.attracts) or not (is_first or company.issuperset(domains)):
                return "pod affinity finds no partner there"
        for each in kind.spreads:
            if node.name not in self._census.spread_over[kind] or self._skews(kind, each, node):
                return f"it would break the spread over {each.term.key}"
        return None

    def _skews(self, kind: Kind, spread: Spread, node: NodeFacts) -> bool:
        counts = self._counts[kind, spread]
        needed = counts[node.labels[spread.term.key]] + spread.term.covers(kind.traits) - spread.max_skew
        # The least count only grows, so the last one found often settles it.
        if needed > self._least.get((kind, spread), 0) and len(counts) >= spread.min_domains:
            self._least[kind, spread] = min(counts.values())
        return needed > self._least.get((kind, spread), 0)


def _domains(terms: Sequence[Term], node: NodeFacts) -> list[_Domain]:
    return [(term.key, node.labels[term.key]) for term in terms if term.key in node.labels]
