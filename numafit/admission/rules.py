"""A node's policy, read once: what the model is to do, and which settings it does not know."""

from functools import lru_cache

from msgspec import Struct

from numafit.policy import Options, Policy

NONE = "none"
BEST_EFFORT = "best-effort"
RESTRICTED = "restricted"
SINGLE_NUMA_NODE = "single-numa-node"

_CLOSEST = "prefer-closest-numa-nodes"
_MAX_ZONES = "max-allowable-numa-nodes"
_CPU_OPTIONS = (
    "align-by-socket",
    "distribute-cpus-across-cores",
    "distribute-cpus-across-numa",
    "full-pcpus-only",
    "prefer-align-cpus-by-uncorecache",
    "strict-cpu-reservation",
)
_GATES_ON_BY_DEFAULT = ("PodLevelResources",)
# The spellings that Go's strconv.ParseBool reads.
_BOOLEANS = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}


class Rules(Struct, frozen=True, cache_hash=True):
    topology: str
    pod_scope: bool
    closest: bool
    pins_cpus: bool
    pins_memory: bool
    whole_cores: bool
    across_zones: bool
    across_cores: bool
    by_socket: bool
    by_l3: bool
    unmodelled: tuple[str, ...]


@lru_cache(maxsize=256)
def of(policy: Policy) -> Rules:
    unknown: list[str] = []

    def word(key: str, value: str, known: tuple[str, ...], guess: str) -> str:
        if value not in known:
            unknown.append(f"{key}={value}")
        return value if value in known else guess

    def switches(key: str, options: Options, known: tuple[str, ...]) -> set[str]:
        unknown.extend(f"{key}: {n}={v}" for n, v in options if n not in known or v not in _BOOLEANS)
        return {name for name, value in options if _BOOLEANS.get(value)}

    policies = (NONE, BEST_EFFORT, RESTRICTED, SINGLE_NUMA_NODE)
    topology = word("topologyManagerPolicy", policy.topology, policies, RESTRICTED)
    scope, alignment = "container", set[str]()
    if topology != NONE:
        scope = word("topologyManagerScope", policy.scope, ("container", "pod"), scope)
        # The limit on zones decides only whether the kubelet starts.
        options = tuple(option for option in policy.topology_options if option[0] != _MAX_ZONES)
        alignment = switches("topologyManagerPolicyOptions", options, (_CLOSEST,))
    word("cpuManagerPolicy", policy.cpu_manager, ("none", "static"), "none")
    word("memoryManagerPolicy", policy.memory_manager, ("None", "Static"), "None")
    cpu = switches("cpuManagerPolicyOptions", policy.cpu_options if policy.pins_cpus else (), _CPU_OPTIONS)
    unknown.extend(
        f"featureGates: {gate}={str(on).lower()}"
        for gate, on in policy.feature_gates
        if on != (gate in _GATES_ON_BY_DEFAULT)
    )
    return Rules(
        topology=topology,
        pod_scope=scope == "pod",
        closest=_CLOSEST in alignment and topology != SINGLE_NUMA_NODE,
        pins_cpus=policy.pins_cpus,
        pins_memory=policy.pins_memory,
        whole_cores="full-pcpus-only" in cpu,
        across_zones="distribute-cpus-across-numa" in cpu,
        across_cores="distribute-cpus-across-cores" in cpu,
        by_socket="align-by-socket" in cpu,
        by_l3="prefer-align-cpus-by-uncorecache" in cpu,
        unmodelled=tuple(unknown),
    )
