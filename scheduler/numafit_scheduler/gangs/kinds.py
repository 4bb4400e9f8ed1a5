"""A group's members, sorted into kinds whose pods can take each other's places."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from numafit.demand import Demand
from numafit.podspec import PodSpec
from numafit_scheduler import traits
from numafit_scheduler.gangs.group import Group
from numafit_scheduler.objects import PodRecord
from numafit_scheduler.traits import Spread, Term, Traits

Offers = Callable[[PodRecord], frozenset[str] | None]
"""The nodes to which a pod is confined, for reasons that only kube-scheduler sees. None for no limit."""


class Kind(Struct, frozen=True, eq=False):
    role: str
    spec: PodSpec
    demand: Demand
    traits: Traits
    attracts: tuple[Term, ...]
    spreads: tuple[Spread, ...]
    node_rules: bytes
    offered: frozenset[str] | None
    members: Sequence[PodRecord]

    @property
    def terms(self) -> tuple[Term, ...]:
        return (*self.attracts, *self.traits.repels, *(each.term for each in self.spreads))

    @property
    def shuns(self) -> tuple[str, ...]:
        """The node labels within whose values no two of it may meet."""
        return tuple(term.key for term in self.traits.repels if term.covers(self.traits))

    def follows(self, other: "Kind") -> bool:
        """kube-scheduler offers it no node until one of the other is placed."""
        can_be_first = all(term.covers(self.traits) for term in self.attracts)
        return not can_be_first and any(term.covers(other.traits) for term in self.attracts)


def of(group: Group, pods: Sequence[PodRecord], others: Iterable[Term], offers: Offers) -> list[Kind]:
    """`others` are the terms by which pods outside the group keep pods away."""
    singles = [_single(group, pod, offers(pod)) for pod in pods]
    terms = tuple({*others, *(term for each in singles for term in each.terms)})
    kinds: dict[Hashable, tuple[Kind, list[PodRecord]]] = {}
    for each in singles:
        # Labels matter only by the terms that they meet, or each pod of an Indexed Job would be a kind.
        met = tuple([term.covers(each.traits) for term in terms])
        key = each.role, _rules(each), met, each.offered
        kinds.setdefault(key, (each, []))[1].extend(each.members)
    return [replace(first, members=members) for first, members in kinds.values()]


def followers(kinds: Sequence[Kind]) -> set[Kind]:
    return {kind for kind in kinds if kind.attracts and any(map(kind.follows, kinds))}


def likeness(group: Group, pod: PodRecord) -> Hashable:
    """Equal for pods to which kube-scheduler offers the same nodes."""
    kind = _single(group, pod, None)
    volumes = kind.spec.volumes or ()
    claims = tuple(str(each.persistent_volume_claim) for each in volumes if each.persistent_volume_claim)
    is_unique = kind.spec.resource_claims or any(each.ephemeral for each in volumes)
    return kind.role, _rules(kind), claims, pod.uid if is_unique else None


def size(demand: Demand) -> tuple[int, int]:
    requests = dict(demand.requests)
    return sum(amount for name, amount in requests.items() if "/" in name), requests.get("cpu", 0)


def _rules(kind: Kind) -> Hashable:
    return kind.demand, kind.node_rules, kind.attracts, kind.spreads, kind.traits.ports, kind.traits.repels


def _single(group: Group, pod: PodRecord, offered: frozenset[str] | None) -> Kind:
    assert pod.wish
    spec, own = pod.wish.spec, pod.traits
    attracts = traits.terms(pod.namespace, spec.affinity.pod_affinity if spec.affinity else None)
    role, spreads = group.role_of(own.labels), traits.spreads(own, spec)
    return Kind(role, spec, pod.demand, own, attracts, spreads, pod.wish.node_rules, offered, (pod,))
