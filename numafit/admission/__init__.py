"""A pure model of the kubelet's topology, CPU, memory and device managers, as of Kubernetes 1.34."""

from numafit.admission.model import admit, outcomes
from numafit.admission.vacate import emptied, filled, release
from numafit.admission.verdict import Admitted, Placement, Refused, Verdict

__all__ = ["Admitted", "Placement", "Refused", "Verdict", "admit", "emptied", "filled", "outcomes", "release"]
