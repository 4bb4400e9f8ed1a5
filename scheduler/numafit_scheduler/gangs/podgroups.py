"""The PodGroup of scheduler-plugins, as one source of groups."""

from urllib.parse import quote

from msgspec import Struct, field

from numafit import eligibility
from numafit.errors import InputError
from numafit.kube.meta import Metadata, Object
from numafit_scheduler.gangs import group as groups
from numafit_scheduler.gangs.group import Group, Key, Source

API_VERSION = "scheduling.x-k8s.io/v1alpha1"
PATH = f"/apis/{API_VERSION}/podgroups"


class Status(Struct, frozen=True, rename="camel"):
    phase: str = ""
    occupied_by: str | None = None
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    schedule_start_time: str | None = None


class _Metadata(Metadata, frozen=True, rename="camel"):
    creation_timestamp: str | None = None


class _Spec(Struct, frozen=True, rename="camel"):
    min_member: int = 1
    min_resources: dict[str, str | int] | None = None
    schedule_timeout_seconds: int | None = None


class PodGroup(Object, frozen=True):
    metadata: _Metadata
    spec: _Spec = field(default_factory=_Spec)
    status: Status = Status()


class Stored(Struct, frozen=True):
    group: Group
    uid: str
    status: Status


def stored(source: PodGroup) -> Stored:
    metadata, spec = source.metadata, source.spec
    key, created = Key(metadata.namespace, metadata.name, Source.POD_GROUP), metadata.creation_timestamp or ""
    timeout = max(spec.schedule_timeout_seconds or 0, 0) or groups.DEFAULT_TIMEOUT_SECONDS
    try:
        amounts = eligibility.amounts({name: str(n) for name, n in (spec.min_resources or {}).items()})
        roles, wishes = groups.roles(metadata.annotations), groups.wishes(metadata.annotations)
        group = Group(key, max(spec.min_member, 1), roles, wishes, tuple(amounts.items()), timeout, created)
    except (InputError, ValueError) as error:
        group = Group(key, max(spec.min_member, 1), created=created, problem=str(error))
    return Stored(group, metadata.uid, source.status)


def path_of(key: Key) -> str:
    return f"/apis/{API_VERSION}/namespaces/{quote(key.namespace, '')}/podgroups/{quote(key.name, '')}"
