"""The static CPU manager: its hints, and what it gives a container."""

from numafit.admission import cpu_picker, wording
from numafit.admission.cpu_shares import DistributionError, TooManySplitsError
from numafit.admission.cpu_topology import Cpus, CpuTopology
from numafit.admission.hints import Hints, Need
from numafit.admission.masks import Search
from numafit.admission.rules import Rules
from numafit.admission.verdict import Refused
from numafit.node import CPU


class CpuHints(Hints):
    __slots__ = ("_by_socket", "_topology")

    def __init__(self, topology: CpuTopology, rules: Rules, free: Cpus, reusable: Cpus, wanted: int) -> None:
        pool, ties = free, []
        if reusable:
            pool = free | reusable
            ties = [bit for bit, cpus in topology.zone_bits if not cpus.isdisjoint(reusable)]
        sources = tuple([(bit, len(cpus & pool)) for bit, cpus in topology.zone_bits])
        Hints.__init__(self, topology.zone_mask, ((CPU, wanted, sources),), ties)
        self._topology, self._by_socket = topology, rules.by_socket

    def capacity(self) -> tuple[tuple[Need, ...], int]:
        # Reserved CPUs count, so a request that only they would let fit a zone is never preferred.
        sources = tuple((bit, len(cpus)) for bit, cpus in self._topology.zone_bits)
        return ((CPU, self.needs[0][1], sources),), self.universe

    @property
    def has_one_width(self) -> bool:
        return not self._by_socket

    def prefers(self, search: Search, mask: int) -> bool:
        width, topology = self.width(search), self._topology
        if mask.bit_count() == width:
            return True
        if not self._by_socket or not 0 < len(topology.sockets) <= len(topology.zones):
            return False
        fewest_sockets = -(-width // (len(topology.zones) // len(topology.sockets)))
        return sum(1 for zones, _ in topology.socket_masks if zones & mask) == fewest_sockets


def allocate(
    topology: CpuTopology, rules: Rules, free: Cpus, reusable: Cpus, wanted: int, mask: int
) -> Cpus | Refused:
    if rules.whole_cores:
        if wanted % topology.threads_per_core:
            return wording.partial_core(wanted, topology.threads_per_core)
        if wanted > (usable := len(free - topology.beside_reserved)):
            return wording.too_few_cores(wanted, usable, len(reusable))
    pool = free | reusable if reusable else free
    aligned: Cpus = frozenset()
    for zones, cpus in topology.socket_masks if rules.by_socket else topology.zone_bits:
        if zones & mask:
            aligned = aligned | (cpus & pool) if aligned else cpus & pool
    try:
        if wanted <= len(aligned):
            return cpu_picker.pick(topology, rules, aligned, wanted)
        pool &= topology.cpus
        inside = cpu_picker.pick(topology, rules, aligned, len(aligned))
        # Not checked sooner, since on uneven sockets the first pick can bring CPUs from outside the pool.
        if wanted > len(pool | inside):
            return wording.too_little(CPU, wanted, len(pool))
        return inside | cpu_picker.pick(topology, rules, pool - inside, wanted - len(inside))
    except TooManySplitsError:
        return wording.undecided(
            CPU, f"{CPU}: the kubelet can split {wanted} over these zones in too many ways"
        )
    except DistributionError as error:
        return wording.undistributable(wanted, hangs=error.hangs)
