"""Which pools each device joins under a config, or why none."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from rich.text import Text
from rich.tree import Tree

from numafit.machine import Machine
from numafit_cli.output import printable
from numafit_deviceplugins import pools
from numafit_deviceplugins.config import PoolConfig


class Membership(Struct, frozen=True):
    kind: str
    pools: tuple[str, ...]
    reasons: dict[str, str]
    """Why it is not in each other pool of its kind."""
    error: str | None


def memberships(configs: Sequence[PoolConfig], machine: Machine) -> dict[str, Membership]:
    skipped = {pool.resource: dict(pool.skipped) for pool in pools.build(configs, machine)}
    found = {}
    for each in pools.select(configs, machine):
        unusable = {name: why for name in each.pools if (why := skipped[name].get(each.device))}
        joined = tuple(name for name in each.pools if name not in unusable)
        found[each.device] = Membership(each.kind, joined, {**each.rejections, **unusable}, each.clash)
    return found


def tree(devices: dict[str, Membership]) -> Tree:
    top = Tree(Text("Pools" if devices else "Pools: there is no device for any", "bold"))
    for device, each in devices.items():
        joined = (
            (", ".join(each.pools), "green") if each.pools else ("no pool", "red" if each.error else "yellow")
        )
        branch = top.add(Text.assemble(f"{'GPU ' * (each.kind == 'gpu')}{printable(device)}: ", joined))
        for reason in _why_none(each):
            branch.add(Text(printable(reason)))
    return top


def _why_none(each: Membership) -> Iterator[str]:
    if each.error:
        yield each.error
    elif not each.reasons and not each.pools:
        yield f"the config has no pool with `devices: {each.kind}`"
    elif not each.pools:
        yield from (f"{resource}: {reason}" for resource, reason in each.reasons.items())
