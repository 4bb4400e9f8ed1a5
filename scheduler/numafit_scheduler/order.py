"""Whether a pod can be bound while others are still on their way to the same kubelet.

The kubelet may admit them in any order, and another order can give each a different zone.
"""

from collections import Counter
from collections.abc import Sequence

from numafit.admission import Admitted
from numafit.demand import Demand
from numafit_scheduler.index import Index, Likeness, strictly

# Past this many steps, waiting for the NRT is quicker than checking.
_MOST_STEPS = 24


def is_safe(index: Index, start: Likeness, demands: Sequence[Demand]) -> bool:
    """True if all the pods are admitted in every order. Pods of one shape have only one order."""
    budget = _MOST_STEPS + len(demands)
    # Orders that have reached the same state with the same pods left go on as one.
    level = {(start, frozenset(Counter(demands).items()))}
    for remaining in range(len(demands), 0, -1):
        following = set()
        for likeness, left in level:
            for demand, _ in left:
                budget -= 1
                verdict = strictly(index.admit(likeness, demand), demand)
                # After an inexact admission, only the NRT can say where the node stands.
                if budget < 0 or not isinstance(verdict, Admitted) or (remaining > 1 and not verdict.exact):
                    return False
                rest = Counter(dict(left)) - Counter([demand])
                following.add((index.likeness(verdict.next_state), frozenset(rest.items())))
        level = following
    return True
