"""How commands print their results."""

import enum
import io
import json
import re
import sys
from typing import Annotated

import msgspec
import typer

from numafit.text import printable as printable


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
    text = msgspec.json.format(msgspec.json.encode(value), indent=2).decode()
    sys.stdout.write(re.sub("[^\n -~]", _escaped, text) + "\n")


def print_document(value: object, style: DocumentFormat) -> None:
    """Prints a Kubernetes object."""
    if style is DocumentFormat.JSON:
        print_json(value)
    else:
        import yaml

        # In ASCII, with escapes for all else.
        sys.stdout.write(yaml.safe_dump(msgspec.to_builtins(value), sort_keys=False))


def _escaped(match: re.Match[str]) -> str:
    """JSON itself escapes only the ASCII controls, and terminals act on others too."""
    return match[0] if match[0].isprintable() else json.dumps(match[0])[1:-1]
