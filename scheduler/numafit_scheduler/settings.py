"""The extender's settings."""

import enum

from msgspec import Struct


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
