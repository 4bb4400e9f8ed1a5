"""The extender's settings."""

import enum
from collections.abc import Mapping

from msgspec import Struct

from numafit.errors import InputError
from numafit.settings import suggest

STRATEGY_ANNOTATION = "numafit.io/strategy"


class Strategy(enum.StrEnum):
    KEEP_ROOM = "keep-room"
    PACK = "pack"
    SPREAD = "spread"


class UnknownNodes(enum.StrEnum):
    """What to do with a node that has no NRT, or whose agent is silent."""

    AVOID = "avoid"
    LAST_RESORT = "last-resort"


class Settings(Struct, frozen=True):
    scheduler_name: str = "numafit"
    strategy: Strategy = Strategy.KEEP_ROOM
    unknown_nodes: UnknownNodes = UnknownNodes.AVOID
    # The verbs have no authentication, and one of them binds pods.
    extender_address: str = "127.0.0.1:9718"
    listen: str = ":9719"

    def strategy_for(self, annotations: Mapping[str, str]) -> Strategy:
        """Raises InputError if the pod asks for one that does not exist."""
        wish = annotations.get(STRATEGY_ANNOTATION)
        try:
            return Strategy(wish or self.strategy)
        except ValueError:
            hint = suggest(str(wish), [strategy.value for strategy in Strategy])
            raise InputError(f"the annotation {STRATEGY_ANNOTATION} is not valid; {hint}") from None
