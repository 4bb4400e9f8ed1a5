"""What a pod means to other pods: how important it is, and beside whom it may run."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec
from msgspec import Struct

from numafit import memo, selectors
from numafit.podspec import PodAffinity, PodSpec, Port, Requirement
from numafit.selectors import Labels, Selector

T = TypeVar("T")

_NAMESPACE_NAME = "kubernetes.io/metadata.name"
_EVERY_ADDRESS = ("", "0.0.0.0")


class Owner(Struct, frozen=True, rename="camel", gc=False):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool | None = None


class Term(Struct, frozen=True, cache_hash=True):
    """Some pods, and the node label within whose values they are to be met or avoided."""

    key: str
    selector: Selector
    namespaces: tuple[str, ...]
    namespace_selector: Selector = selectors.NOTHING

    @property
    def is_doubtful(self) -> bool:
        """It goes by labels of namespaces, which we do not watch. It is then taken to cover them all."""
        chosen = self.namespace_selector
        return chosen != selectors.NOTHING and any(rule.key != _NAMESPACE_NAME for rule in chosen)

    def covers(self, pod: "Traits") -> bool:
        return selectors.selects(self.selector, pod.labels) and (
            pod.namespace in self.namespaces
            or self.is_doubtful
            or selectors.selects(self.namespace_selector, ((_NAMESPACE_NAME, pod.namespace),))
        )


class Spread(Struct, frozen=True, cache_hash=True):
    term: Term
    max_skew: int
    min_domains: int


class Traits(Struct, frozen=True, cache_hash=True, gc=False):
    """Replicas share one value."""

    namespace: str = ""
    labels: Labels = ()
    priority: int = 0
    owner: Owner | None = None
    ports: tuple[Port, ...] = ()
    repels: tuple[Term, ...] = ()
    restarts: bool = True
    """Its containers are started again whenever they end, so it does not end by itself."""


class Wish(Struct, frozen=True):
    """What is kept of a pod only until it is bound."""

    spec: PodSpec
    nominated: str | None = None
    strategy: str | None = None

    @property
    def node_rules(self) -> bytes:
        """Equal for pods that the same nodes exclude."""
        affinity = self.spec.affinity and self.spec.affinity.node_affinity
        return msgspec.json.encode((self.spec.node_selector, affinity, self.spec.tolerations))


def of(namespace: str, labels: Mapping[str, str], owner: Owner | None, spec: PodSpec) -> Traits:
    containers = spec.containers
    if spec.init_containers:
        containers += tuple([each for each in spec.init_containers if each.restart_policy == "Always"])
    return _traits(
        namespace,
        tuple(labels.items()),
        spec.priority or 0,
        owner,
        tuple([port for each in containers for port in each.ports or () if port.host_port]),
        terms(namespace, spec.affinity.pod_anti_affinity) if spec.affinity else (),
        spec.restart_policy in (None, "Always"),
    )


@memo.passing(maxsize=4096)
def _traits(
    namespace: str,
    labels: Labels,
    priority: int,
    owner: Owner | None,
    ports: tuple[Port, ...],
    repels: tuple[Term, ...],
    restarts: bool,
) -> Traits:
    # The pods of an Indexed Job or a StatefulSet differ in a label, and share the rest.
    return Traits(
        namespace, tuple(map(shared, labels)), priority, shared(owner), ports, shared(repels), restarts
    )


@memo.passing(maxsize=4096)
def _first_seen(value: object) -> object:
    return value


def shared(value: T) -> T:
    """An equal value that others already hold, if there is one."""
    return _first_seen(value)  # type: ignore[return-value]


def terms(namespace: str, affinity: PodAffinity | None) -> tuple[Term, ...]:
    """The required ones."""
    return tuple(
        Term(
            each.topology_key,
            selectors.of(each.label_selector),
            each.namespaces or (() if each.namespace_selector else (namespace,)),
            selectors.of(each.namespace_selector),
        )
        for each in (affinity and affinity.required) or ()
    )


def spreads(pod: Traits, spec: PodSpec) -> tuple[Spread, ...]:
    """The constraints that must hold."""
    found = []
    for each in spec.topology_spread_constraints or ():
        if each.when_unsatisfiable == "DoNotSchedule":
            own = (Requirement(k, "In", (v,)) for k, v in pod.labels if k in (each.match_label_keys or ()))
            # Here alone, kube-scheduler takes an empty selector to count no pod.
            selector = (*selectors.of(each.label_selector), *own) or selectors.NOTHING
            term = Term(each.topology_key, selector, (pod.namespace,))
            found.append(Spread(term, each.max_skew, each.min_domains or 1))
    return tuple(found)


def clash(first: Port, second: Port) -> bool:
    return (first.host_port, first.protocol) == (second.host_port, second.protocol) and (
        first.host_ip == second.host_ip or first.host_ip in _EVERY_ADDRESS or second.host_ip in _EVERY_ADDRESS
    )
