"""The view of each node: its NRT, plus the pods that are on their way to it.

Nothing here is a truth of its own: all follows from API objects, apart from reservations, which only tide a
pod over from filter to bind. Only an NRT frees room.
"""

import logging
from collections import Counter
from collections.abc import Callable

from numafit.admission import Admitted
from numafit.admission.verdict import KUBELET_REASONS
from numafit.demand import Demand
from numafit.eligibility import NodeFacts, Taint
from numafit.nrt import fingerprint
from numafit_scheduler.index import Index, Likeness
from numafit_scheduler.objects import PodRecord, Published

log = logging.getLogger(__name__)

# An agent shows a pod within a second. There is no heartbeat: silence about a pod is the sign.
DEAD_SECONDS = 15.0
# kube-scheduler does not say when it gives up on a pod between filter and bind.
RESERVATION_SECONDS = 10.0

NO_TOPOLOGY = "no NodeResourceTopology; is the numafit agent running there?"
DEAD_AGENT = "the NodeResourceTopology has stopped following the node's pods; is the numafit agent running?"


class Claim:
    __slots__ = ("binding", "bound", "demand", "since")

    def __init__(self, demand: Demand, since: float, *, bound: bool = False) -> None:
        self.demand = demand
        self.since = since
        self.binding = False
        """Its bind call is being served."""
        self.bound = bound
        """The API server is known to have the binding."""


class Book:
    """All that is known about one node."""

    __slots__ = ("barred", "dead", "in_flight", "pods", "published", "reserved", "steps")

    def __init__(self) -> None:
        self.published: Published | None = None
        self.pods: dict[str, PodRecord] = {}
        """Bound and not finished, by UID."""
        self.in_flight: dict[str, Claim] = {}
        """Bound and not yet in the NRT, in the order of binding."""
        self.reserved: dict[str, Claim] = {}
        """Given this node by filter and not yet bound, in that order."""
        self.barred: frozenset[Demand] = frozenset()
        self.dead = False
        self.steps: list[Likeness] = []
        """The state before each claim, and after the last. Holding them keeps their verdicts."""


class Cache:
    """`on_change(name)` is called when a node's view is out of date; `index` is current whenever it is
    read.
    """

    def __init__(
        self, clock: Callable[[], float], on_change: Callable[[str], None] = lambda name: None
    ) -> None:
        self.books: dict[str, Book] = {}
        self.facts: dict[str, NodeFacts] = {}
        self.soft_taints: Counter[Taint] = Counter()
        self.refusals: Counter[tuple[str, str]] = Counter()
        """By the pod's scheduler and the kubelet's reason."""
        self._index = Index()
        self._clock = clock
        self._on_change = on_change
        self._stale: set[str] = set()
        self._busy: set[str] = set()
        self._reserved_on: dict[str, str] = {}

    @property
    def index(self) -> Index:
        self.refresh()
        return self._index

    @property
    def is_stale(self) -> bool:
        return bool(self._stale)

    def refresh(self) -> None:
        while self._stale:
            self._rebuild(self._stale.pop())

    def why_unknown(self, name: str) -> str:
        """For a node that is not in the index."""
        book = self.books.get(name)
        return DEAD_AGENT if book and book.dead else NO_TOPOLOGY

    def on_node(self, old: NodeFacts | None, new: NodeFacts | None) -> None:
        if old:
            del self.facts[old.name]
            self.soft_taints -= Counter(taint for taint in old.taints if taint.effect == "PreferNoSchedule")
        if new:
            self.facts[new.name] = new
            self.soft_taints.update(taint for taint in new.taints if taint.effect == "PreferNoSchedule")

    def on_topology(self, old: Published | None, new: Published | None) -> None:
        if (either := new or old) is None:
            return
        book = self._changing(either.node)
        book.published = new
        if not (old and new and self._index.likeness(old.state) is self._index.likeness(new.state)):
            book.barred = frozenset()
        if new and book.in_flight:
            # Another exporter's object is taken to include the pods that had started before it was written.
            shown = (
                new.state.pods if new.names_pods else {uid for uid, pod in book.pods.items() if pod.started}
            )
            book.in_flight = {uid: claim for uid, claim in book.in_flight.items() if uid not in shown}

    def on_pod(self, old: PodRecord | None, new: PodRecord | None) -> None:
        if old and not (new and new.uid == old.uid):
            self._forget(old)
            old = None
        if not (new and new.node):
            return
        if new.finished:
            if not (old and old.finished):
                self._forget(new)
            if old and not old.finished and new.reason in KUBELET_REASONS:
                self._refused(new, new.node)
            return
        book = self.books.get(new.node) or self._changing(new.node)
        book.pods[new.uid] = new
        if not (old and old.node):
            self._arrived(new, new.node)
        if new.started and new.terminating and new.uid in book.in_flight:
            del self._changing(new.node).in_flight[new.uid]

    def _arrived(self, pod: PodRecord, name: str) -> None:
        self.unreserve(pod.uid)
        book = self._changing(name)
        shown = book.published
        if claim := book.in_flight.get(pod.uid):
            claim.bound = True
        elif pod.demand.may_need_alignment and not (
            shown and (pod.uid in shown.state.pods if shown.names_pods else pod.started)
        ):
            book.in_flight[pod.uid] = Claim(pod.demand, self._clock(), bound=True)

    def _forget(self, pod: PodRecord) -> None:
        self.unreserve(pod.uid)
        if pod.node and pod.node in self.books:
            book = self._changing(pod.node)
            book.pods.pop(pod.uid, None)
            book.in_flight.pop(pod.uid, None)

    def _refused(self, pod: PodRecord, name: str) -> None:
        self._changing(name).barred |= {pod.demand}
        self.refusals[pod.scheduler, pod.reason] += 1
        fields = {
            "pod": f"{pod.namespace}/{pod.name}",
            "node": name,
            "reason": pod.reason,
            "scheduler": pod.scheduler,
        }
        log.warning("the kubelet refused a pod", extra=fields)

    def reserve(self, uid: str, name: str, demand: Demand) -> Claim:
        """Keeps a reservation that the pod already has on this node, and so its place in line."""
        if self._reserved_on.get(uid) != name:
            self.unreserve(uid)
            self._reserved_on[uid] = name
            self._changing(name).reserved[uid] = Claim(demand, self._clock())
        return self.books[name].reserved[uid]

    def unreserve(self, uid: str) -> None:
        if name := self._reserved_on.pop(uid, None):
            del self._changing(name).reserved[uid]

    def launch(self, uid: str, name: str, claim: Claim) -> None:
        """The pod is about to be bound."""
        self.unreserve(uid)
        claim.since = self._clock()
        self._changing(name).in_flight[uid] = claim

    def abort(self, uid: str, name: str) -> None:
        """The binding is known to have failed."""
        book = self._changing(name)
        if uid in book.in_flight and not book.in_flight[uid].bound:
            del book.in_flight[uid]

    def expire(self) -> None:
        """To be called about once a second."""
        self.refresh()
        now = self._clock()
        for name in list(self._busy):
            book = self.books[name]
            for uid, claim in list(book.reserved.items()):
                if not claim.binding and now - claim.since > RESERVATION_SECONDS:
                    self.unreserve(uid)
            for uid, claim in list(book.in_flight.items()):
                # A binding whose answer was lost would have shown in the watch by now.
                if not (claim.binding or claim.bound) and now - claim.since > DEAD_SECONDS:
                    self.abort(uid, name)
            if not book.dead and self._is_silent(book):
                self._changing(name)

    def _is_silent(self, book: Book) -> bool:
        """Other exporters take up to a minute, so their silence says nothing."""
        if book.published is None or not book.published.names_pods:
            return False
        return any(
            claim.bound and self._clock() - claim.since > DEAD_SECONDS for claim in book.in_flight.values()
        )

    def _changing(self, name: str) -> Book:
        self._on_change(name)
        self._stale.add(name)
        return self.books.get(name) or self.books.setdefault(name, Book())

    def _rebuild(self, name: str) -> None:
        book = self.books[name]
        shown = book.published
        if shown and shown.fingerprint and book.in_flight:
            self._settle_by_fingerprint(book, shown.fingerprint)
        if book.dead != self._is_silent(book):
            book.dead = not book.dead
            log.warning(
                "node's agent is silent" if book.dead else "node's silence is over", extra={"node": name}
            )
        steps = [self._index.likeness(shown.state)] if shown and not book.dead else []
        for claim in (*book.in_flight.values(), *book.reserved.values()) if steps else ():
            verdict = self._index.admit(steps[-1], claim.demand)
            # A pod that the kubelet is going to refuse takes nothing.
            steps.append(
                self._index.likeness(verdict.next_state) if isinstance(verdict, Admitted) else steps[-1]
            )
        book.steps = steps
        self._index.put(name, steps[-1] if steps else None, book.barred)
        if book.reserved or (book.in_flight and shown):
            self._busy.add(name)
        else:
            self._busy.discard(name)
        if not (shown or book.pods or book.in_flight or book.reserved):
            del self.books[name]

    def _settle_by_fingerprint(self, book: Book, theirs: str) -> None:
        if fingerprint.of((pod.namespace, pod.name) for pod in book.pods.values()) == theirs:
            book.in_flight = {uid: claim for uid, claim in book.in_flight.items() if uid not in book.pods}
