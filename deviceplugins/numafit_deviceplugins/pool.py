"""A pool on one machine: its devices, the IDs under which the kubelet knows them, and what a grant holds."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from msgspec import Struct

from numafit import chooser
from numafit_deviceplugins.config import PoolConfig, address_variable


class Member(Struct, frozen=True):
    """One device of a pool or, in mode `all`, all of them as one."""

    name: str
    """What the NRT calls it: the same on every machine of a kind."""
    ids: tuple[str, ...]
    """One per slot. The kubelet stores them, so they must survive restarts and reboots."""
    numa: int | None
    addresses: tuple[str, ...]
    files: tuple[str, ...]
    fault: str | None = None
    """Why it is unhealthy."""


class Grant(Struct, frozen=True):
    members: tuple[Member, ...]
    files: tuple[str, ...]
    env: Mapping[str, str]


class Pool(Struct, frozen=True, dict=True):
    config: PoolConfig
    members: tuple[Member, ...] = ()
    common_files: tuple[str, ...] = ()
    ids_variable: str | None = None
    """An environment variable that is to list the granted IDs."""
    skipped: tuple[tuple[str, str], ...] = ()
    """Devices that the pool selects and cannot serve, each with the reason."""

    @cached_property
    def member_of(self) -> Mapping[str, Member]:
        return {slot: member for member in self.members for slot in member.ids}

    @cached_property
    def healthy_ids(self) -> frozenset[str]:
        return frozenset(slot for member in self.members if not member.fault for slot in member.ids)

    def prefer(self, available: Iterable[str], required: Sequence[str], size: int) -> list[str]:
        """The IDs that a container should get. IDs that have left the pool are passed over."""
        offered: dict[str, list[str]] = {}
        for slot in set(available).difference(required):
            if member := self.member_of.get(slot):
                offered.setdefault(member.name, []).append(slot)
        taken = Counter(self.member_of[slot].name for slot in required if slot in self.member_of)
        picked = chooser.choose(
            {name: len(slots) for name, slots in offered.items()}, taken, size - len(required)
        )
        return [
            *required,
            *(slot for name, count in picked.items() for slot in sorted(offered[name])[:count]),
        ]

    def grant(self, ids: Iterable[str]) -> Grant:
        """Raises KeyError for an ID that is not in the pool."""
        names = {self.member_of[slot].name for slot in ids}
        members = tuple(member for member in self.members if member.name in names)
        addresses = dict.fromkeys(address for member in members for address in member.addresses)
        env = {address_variable(self.config.resource): ",".join(addresses)}
        if self.ids_variable:
            env[self.ids_variable] = ",".join(member.ids[0] for member in members)
        return Grant(
            members, (*(file for member in members for file in member.files), *self.common_files), env
        )


def slot_ids(name: str, config: PoolConfig) -> tuple[str, ...]:
    if config.mode == "exclusive":
        return (name,)
    return tuple(f"{name}::{slot}" for slot in range(config.slot_count))


def selects(config: PoolConfig, *, virtual: bool) -> bool:
    return config.select.function in ("any", "virtual" if virtual else "physical")
