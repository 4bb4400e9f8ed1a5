"""Kubelet settings under which less is aligned, or predicted, than an operator may think."""

from collections.abc import Iterator

from numafit.admission import rules
from numafit.doctor.findings import Finding
from numafit.policy import Policy


def check(policy: Policy, zones: int) -> Iterator[Finding]:
    for setting in rules.of(policy).unmodelled:
        yield Finding(
            "kubelet-option", "warning", f"numafit does not model {setting}, so it predicts roughly"
        )
    # With one NUMA node there is nothing to align.
    if zones < 2:
        return
    if policy.topology == rules.NONE:
        yield Finding("topology-policy", "warning", "topologyManagerPolicy is none, so no pod is aligned")
    elif policy.topology == rules.BEST_EFFORT:
        message = "topologyManagerPolicy is best-effort, so a pod that cannot be aligned runs unaligned"
        yield Finding("topology-policy", "note", message)
    if policy.cpu_manager == "none":
        yield Finding("cpu-policy", "warning", "cpuManagerPolicy is none, so no pod's CPUs are aligned")
    if policy.memory_manager == "None":
        # Linux takes memory near the CPU that asks, so pinned CPUs give most of the benefit.
        message = "memoryManagerPolicy is None, so a pod's memory may come from another NUMA node"
        yield Finding("memory-policy", "note", message)
