"""What all API objects have in common."""

from msgspec import Struct


class Metadata(Struct, frozen=True, rename="camel"):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    annotations: dict[str, str] = {}


class Object(Struct, frozen=True, rename="camel"):
    metadata: Metadata
