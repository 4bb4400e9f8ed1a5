"""Network interfaces, as far as RDMA devices depend on them."""

import re

from numafit_agent.hardware import formats
from numafit_agent.hardware.tree import Tree

_CLASS = "sys/class/net"

_NAME = re.compile(r"[^/\s]{1,127}")
_REPRESENTOR = re.compile(r"(c[0-9]+)?pf[0-9]+((vf|sf)[0-9]+|hpf)?")


def parse_name(text: str) -> str | None:
    if text and (not _NAME.fullmatch(text) or text in (".", "..")):
        raise ValueError(f"{text!r} is not an interface name")
    return text or None


def of_device(tree: Tree, directory: str) -> dict[str, int]:
    """A device's own interfaces, each with the RDMA number of its port, which counts from 1."""
    ports = {}
    for name in formats.in_natural_order(tree.names(f"{directory}/net")):
        interface = f"{directory}/net/{name}"
        # In switchdev mode, the switch ports that face other functions are listed here too.
        if _is_representor(tree, interface):
            continue
        # Older kernels give the port only in `dev_id`.
        index = tree.read(f"{interface}/dev_port", formats.natural)
        ports[name] = 1 + (index or tree.read(f"{interface}/dev_id", formats.hexadecimal) or 0)
    return ports


def hardware_below(tree: Tree, name: str) -> frozenset[str]:
    """The directories of the lowest interfaces that carry this one, through VLANs, bonds and bridges."""
    lowest, seen, pending = set(), {name}, [name]
    while pending:
        directory = tree.resolve(f"{_CLASS}/{pending.pop()}")
        if directory is None:
            continue
        lower = {entry[len("lower_") :] for entry in tree.names(directory) if entry.startswith("lower_")}
        if not lower:
            lowest.add(directory)
        pending.extend(sorted(lower - seen))
        seen |= lower
    return frozenset(lowest)


def _is_representor(tree: Tree, interface: str) -> bool:
    # Drivers with no switch refuse this read with EOPNOTSUPP, which Tree takes for "no value".
    return _REPRESENTOR.fullmatch(tree.read(f"{interface}/phys_port_name", str) or "") is not None
