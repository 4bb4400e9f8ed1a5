"""Pools as the text of a config."""

import math
import textwrap
from collections.abc import Mapping, Sequence

import msgspec
import yaml

from numafit_deviceplugins.config import GpuConfig, PoolConfig


def document(pools: Sequence[PoolConfig], gpu: GpuConfig) -> dict[str, object]:
    return ({"gpu": _plain(gpu)} if gpu != GpuConfig() else {}) | {"pools": _plain(tuple(pools))}


def as_yaml(pools: Sequence[PoolConfig], gpu: GpuConfig, comments: Mapping[str, str]) -> str:
    """`comments` are by resource."""
    parts = []
    for pool in pools:
        if comment := comments.get(pool.resource):
            parts.append(textwrap.indent(comment, "# ") + "\n")
        parts.append(yaml.dump([_plain(pool)], Dumper=_Dumper, sort_keys=False, width=math.inf))
    head = yaml.dump({"gpu": _plain(gpu)}, sort_keys=False, width=math.inf) if gpu != GpuConfig() else ""
    return head + "pools:\n" + textwrap.indent("".join(parts), "  ")


def _plain(value: object) -> object:
    """Leaves out every key that has its default."""
    if isinstance(value, msgspec.Struct):
        pairs = ((field, getattr(value, field.name)) for field in msgspec.structs.fields(value))
        return {field.encode_name: _plain(each) for field, each in pairs if each != field.default}
    return [_plain(each) for each in value] if isinstance(value, tuple) else value


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def _represent_list(dumper: _Dumper, items: list[object]) -> yaml.SequenceNode:
    node = dumper.represent_list(items)
    node.flow_style = all(isinstance(item, str) for item in items)
    # Helm reads an id such as 1e10 as a number, although PyYAML sees no need to quote it.
    for item in node.value if node.flow_style else ():
        item.style = '"'
    return node


_Dumper.add_representer(list, _represent_list)
