"""A world filled as the watches would fill it, with `admit` in the place of kubelets."""

import itertools
from collections import Counter

import msgspec
from msgspec.structs import replace

from numafit.admission import Admitted, admit, release
from numafit.eligibility import NodeFacts
from numafit.kube.events import timestamp
from numafit_queues import bookings, jobs
from numafit_queues import queue as queues
from numafit_queues.config import JOB
from numafit_queues.reasons import Judge
from numafit_queues.round import Round
from numafit_queues.settings import Rules
from numafit_queues.world import World
from numafit_scheduler.objects import Pod, Published, pod_record
from numafit_scheduler.reservations import stored
from tests.unit.admission.nodes import GPU, limits
from tests.unit.gangs.yard import EIGHT, HOST

EPOCH = 1_800_000_000


def template(gpus, labels=None, annotations=None, **spec):
    container = gpus if isinstance(gpus, dict) else limits(gpu=gpus)
    usual = {"containers": [container], "restartPolicy": "Never", "schedulerName": "numafit"}
    return {"metadata": {"labels": labels or {}, "annotations": annotations or {}}, "spec": usual | spec}


def job_document(name, queue, gpus, *, count=1, completions=None, created=EPOCH, marks=None, **options):
    namespace = options.pop("namespace", "default")
    pods = template(gpus, **options)
    pods["metadata"]["labels"] = {**pods["metadata"]["labels"], "job": name}
    metadata = {"name": name, "namespace": namespace, "uid": name, "resourceVersion": "1"}
    metadata |= {"creationTimestamp": timestamp(created), "labels": {queues.LABEL: queue}}
    spec = {"suspend": True, "parallelism": count, "completions": completions or count, "template": pods}
    return {
        "metadata": metadata | {"annotations": marks or {}},
        "spec": spec | {"selector": {"matchLabels": {"job": name}}},
    }


def read(document, kind=JOB):
    return jobs.of(kind, msgspec.convert(document, jobs.Stored))


def booking(name, queue, pod_sets, selector, status=None, uid=None, **spec):
    metadata = {
        "name": name,
        "namespace": "default",
        "uid": uid or name,
        "creationTimestamp": timestamp(EPOCH),
    }
    spec = {"queue": queue, "selector": {"matchLabels": selector}, "podSets": pod_sets} | spec
    document = msgspec.json.encode({"metadata": metadata, "spec": spec, "status": status or {}})
    return bookings.of(msgspec.json.decode(document, type=stored.Reservation))


class Office:
    def __init__(self, nodes=2, state=EIGHT, rules=None, world=None):
        self.world = world or World(rules or Rules())
        self.ledger = self.world.ledger
        self.now = EPOCH
        self.states, self.pods, self.documents = {}, {}, {}
        self._serials = itertools.count()
        for number in range(nodes):
            self.add_node(f"n{number}", state)

    def add_node(self, name, state=EIGHT, **labels):
        allocatable = Counter(pods=110, cpu=1000 * len(state.free_cpus))
        for entry in (entry for zone in state.zones for entry in zone.memory):
            allocatable[entry.type] += entry.allocatable
        allocatable.update({each.name: sum(d.free for d in each.devices) for each in state.resources})
        self.world.on_node(None, NodeFacts(name, {HOST: name, **labels}, (), dict(allocatable)))
        self._publish(name, state)

    def queue(self, name, gpus=None, **spec):
        document = {"metadata": {"name": name}, "spec": {"quota": {} if gpus is None else {GPU: gpus}} | spec}
        self.ledger.on_queue(
            self.ledger.queues.get(name), queues.of(msgspec.convert(document, queues.Stored))
        )

    def submit(self, name, queue, gpus, **options):
        self.now += 1
        self.documents[name] = job_document(name, queue, gpus, created=self.now, **options)
        self.ledger.on_job(None, read(self.documents[name]))
        return name

    def reserve(self, name, queue, gpus, count):
        pod_sets = [{"count": count, "template": template(gpus)}]
        self.ledger.on_booking(None, booking(name, queue, pod_sets, {"app": name}, durationSeconds=10**6))

    def job(self, name):
        return next(each for each in self.ledger.jobs.values() if each.name == name)

    def change(self, name, **fields):
        self.ledger.on_job(self.job(name), replace(self.job(name), **fields))

    def pod(self, pods, node=None, owner=None, **status):
        """A bound one is admitted by the kubelet, which must not refuse it."""
        uid = f"pod-{next(self._serials)}"
        namespace = self.job(owner).namespace if owner else "default"
        metadata = {"name": uid, "uid": uid, "namespace": namespace, "creationTimestamp": timestamp(self.now)}
        metadata |= {"ownerReferences": [{"kind": "Job", "uid": owner, "controller": True}] if owner else []}
        status = {"phase": "Running" if node else "Pending"} | status
        document = {"metadata": pods["metadata"] | metadata, "spec": pods["spec"] | {"nodeName": node}}
        record = pod_record(msgspec.convert(document | {"status": status}, Pod))
        if node:
            state = self.states[node]
            verdict = admit(state, record.demand)
            assert isinstance(verdict, Admitted), verdict
            self._publish(node, replace(verdict.next_state, pods={**state.pods, uid: verdict.holding}))
        self.show(uid, record)
        return uid

    def show(self, uid, record):
        self.world.on_pod(self.pods.pop(uid, None), record)
        self.pods |= {uid: record} if record else {}

    def end_pod(self, uid, *, succeeded=False):
        pod = self.pods[uid]
        if pod.node and uid in (state := self.states[pod.node]).pods:
            others = {each: holding for each, holding in state.pods.items() if each != uid}
            self._publish(pod.node, replace(release(state, state.pods[uid]), pods=others))
        self.show(uid, replace(pod, finished=True, succeeded=True) if succeeded else None)

    def pods_of(self, name):
        return [uid for uid, pod in self.pods.items() if pod.traits.owner and pod.traits.owner.uid == name]

    def end(self, *names):
        for name in names:
            self.ledger.on_job(self.job(name), None)
            for uid in self.pods_of(name):
                self.end_pod(uid)

    def decide(self):
        """Goes on until nothing more is due, and returns the grants, which count from then on."""
        world, found = self.world, []
        while True:
            self.ledger.settle()
            world.precedence.update(self.now)
            one = Round(world, self.now)
            for grant in filter(None, one.decisions()):
                self.ledger.assume(grant)
                found.append(grant)
            one.close()
            world.patience.review(one.blocked, self.now)
            if world.patience.due > self.now:
                return found

    def run(self):
        """Decides, and has it all come true. Returns the names, in the order of release."""
        found = self.decide()
        for grant in found:
            self.start(grant)
        self.ledger.settle()
        return [grant.request.reference.name for grant in found]

    def start(self, grant):
        name, id_ = grant.request.reference.name, grant.request.id
        if pending := self.ledger.bookings.get(id_):
            keep = replace(grant.keep, uid=pending.uid)
            self.ledger.on_booking(pending, replace(pending, status=grant.status, keep=keep))
            return
        self.change(name, is_suspended=False, within=grant.status.within)
        for place in grant.status.places:
            for _ in range(place.count):
                self.pod(self.documents[name]["spec"]["template"], place.node, name)
        self.ledger.withdraw(id_)

    def why(self, name):
        self.ledger.settle()
        lines = self.ledger.lines.values()
        request = next(each for line in lines for each in line if each.reference.name == name)
        reason = Judge(self.world, self.now).reason(request)
        return f"{reason.code}: {reason.text}"

    def _publish(self, name, state):
        self.states[name] = state
        self.world.cache.on_topology(None, Published(name, state))


def hold_for(office, grant, *, with_status=True):
    owner = grant.request.reference
    options = {"job": msgspec.to_builtins(owner), "expiresAt": grant.status.expires_at, "uid": "hold"}
    pod_sets = [{"count": grant.request.size, "template": template(4)}]
    status = grant.status if with_status else None
    return booking(bookings.hold_name(owner), "q", pod_sets, {"job": owner.name}, status, **options)
