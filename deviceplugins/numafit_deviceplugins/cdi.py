"""CDI specs for what Allocate cannot know: the pod's other containers, and the container's other pools.

Allocate returns a name that was never used before, and the kubelet stores it. Each spec is then a function of
the kubelet's checkpoint, so it can only ever describe the container that has its name.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Set

import msgspec

from numafit.errors import NumafitError
from numafit_deviceplugins import contents
from numafit_deviceplugins.contents import Grant
from numafit_deviceplugins.ledger import Entry, Records
from numafit_deviceplugins.pool import Pool

_KIND = "numafit.io/grant"
_NAME = re.compile(rf"{re.escape(_KIND)}=(g[0-9a-f]{{32}})")

is_ours = re.compile(r"numafit-g[0-9a-f]{32}\.json").fullmatch

OwnVariables = Callable[[str, str], Set[str]]
"""Pod UID, container name -> the variables that the container's spec sets."""


class GrantError(NumafitError):
    """Why a container cannot have its devices."""


def fresh_name() -> str:
    return f"{_KIND}=g{secrets.token_hex(16)}"


def specs(records: Records, pools: Mapping[str, Pool], own_variables: OwnVariables) -> dict[str, bytes]:
    """File name -> content. A name that cannot be given its due has no spec, and so starts no container."""
    files = {}
    for entry in records.entries:
        if entry.resource not in pools or _KIND.encode() not in (entry.stored_answer or b""):
            continue
        try:
            edits = _edits(entry, records.by_pod[entry.pod], pools, own_variables(entry.pod, entry.container))
        except GrantError:
            continue
        for match in filter(None, (_NAME.fullmatch(device.name) for device in entry.answer.cdi_devices)):
            spec = {
                "cdiVersion": "0.5.0",
                "kind": _KIND,
                "devices": [{"name": match[1], "containerEdits": edits}],
            }
            files[f"numafit-{match[1]}.json"] = msgspec.json.encode(spec)
    return files


def grant_of(entry: Entry, pod: Iterable[Entry], pools: Mapping[str, Pool]) -> Grant:
    """For a container that joins, all that its pod has of the pool."""
    pool, ids = pools[entry.resource], entry.ids
    if pool.joining:
        pool = pools[pool.config.resource]
        ids = {slot for other in pod if other.resource == pool.resource for slot in other.ids}
        if not ids:
            raise GrantError(
                f"{entry.resource} joins the pod's {pool.resource}, but no container of the pod asks for that"
            )
    try:
        return Grant.of(pool, ids)
    except KeyError as error:
        raise GrantError(f"the device {error} of {pool.resource} is no longer on the node") from error


def _edits(entry: Entry, pod: list[Entry], pools: Mapping[str, Pool], own: Set[str]) -> dict[str, object]:
    kind = pools[entry.resource].config.devices
    siblings = [each for each in pod if each.container == entry.container and each.resource in pools]
    grants = [
        grant_of(each, pod, pools)
        for each in sorted(siblings, key=lambda each: each.resource)
        if pools[each.resource].config.devices == kind
    ]
    grant = grant_of(entry, pod, pools)
    # CDI is applied last, and would override what the pod's author has set.
    common = {name: value for name, value in contents.common_env(grants).items() if name not in own}
    files = () if entry.answer.devices else grant.files
    return {
        "env": [f"{name}={value}" for name, value in {**grant.own_env, **common}.items()],
        "deviceNodes": [{"path": file, "permissions": "rw"} for file in files],
    }
