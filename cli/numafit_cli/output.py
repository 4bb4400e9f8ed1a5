"""How commands print their results."""

import enum
import io
import sys
from typing import Annotated

import msgspec
import typer


class Format(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


class DocumentFormat(enum.StrEnum):
    YAML = "yaml"
    JSON = "json"


FormatOption = Annotated[Format, typer.Option("--output", "-o", help="Output format.")]


def print_json(value: object) -> None:
    """JSON is UTF-8 whatever the locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    sys.stdout.write(msgspec.json.format(msgspec.json.encode(value), indent=2).decode() + "\n")


def print_document(value: object, style: DocumentFormat) -> None:
    """Prints a Kubernetes object."""
    if style is DocumentFormat.JSON:
        print_json(value)
    else:
        sys.stdout.write(msgspec.yaml.encode(value).decode())


def printable(text: str) -> str:
    """Text from hardware or a cluster, with whatever a terminal would act on spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
