"""Finds the peers' configs in a file: bare, or in ConfigMaps among other objects."""

import json
import re
from collections.abc import Iterator, Sequence

import yaml
from msgspec import Struct

from numafit import settings
from numafit.errors import InputError
from numafit.yaml_loader import Loader
from numafit_agent.importing.peer import Peer
from numafit_agent.importing.values import Note, Origin, Value


class Found(Struct, frozen=True):
    peer: Peer
    config: Value
    names: tuple[str, ...] = ()
    """Of the ConfigMap and the data key that hold it."""


def find(data: bytes, file: str, peers: Sequence[Peer], notes: list[Note]) -> Iterator[Found]:
    for document in _documents(settings.text_of(data, file), Origin(file)):
        items = document.get("items")
        for each in items.items() if items else [document]:
            if each.is_section:
                yield from _recognise(each, peers)
                yield from _in_config_map(each, peers, notes)


def _recognise(config: Value, peers: Sequence[Peer], names: tuple[str, ...] = ()) -> list[Found]:
    keys = {str(key.value).lower() for key, _ in config.node.value}
    known = (p for p in peers if p.marker.lower() in keys or (p.also_known_by and p.also_known_by(keys)))
    return [Found(peer, config, names) for peer in known]


def _in_config_map(manifest: Value, peers: Sequence[Peer], notes: list[Note]) -> Iterator[Found]:
    data, metadata = manifest.get("data"), manifest.get("metadata")
    if not (data and data.is_section):
        return
    name = metadata.get("name") if metadata and metadata.is_section else None
    for key, value in data.entries():
        names = (name.text(), key) if name else (key,)
        found = [each for config in _embedded(value, peers) for each in _recognise(config, peers, names)]
        if not found and key.endswith(".json"):
            notes.append(value.note("ignored, as it is not the config of a known plugin"))
        yield from found


def _embedded(value: Value, peers: Sequence[Peer]) -> list[Value]:
    if not isinstance(value.node, yaml.ScalarNode):
        return [value] if value.is_section else []
    # Other keys may hold scripts or certificates, which must not count as broken configs.
    if not any(re.search(peer.telltale or rf"{peer.marker}\W?\s*:", value.text(), re.I) for peer in peers):
        return []
    block = value.node.style == "|"
    return _documents(value.text(), Origin(value.origin.file, value.line + block, keeps_lines=block))


def _documents(text: str, origin: Origin) -> list[Value]:
    text = text.removeprefix("\ufeff")
    is_json = text.lstrip().startswith(("{", "//", "/*"))
    try:
        # YAML takes all JSON except for tabs.
        nodes = list(yaml.compose_all(text.replace("\t", " ") if is_json else text, Loader))
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        problem = _json_problem(text, origin) if is_json else None
        raise InputError(problem or _yaml_problem(error, origin)) from error
    return [Value(node, origin) for node in nodes if isinstance(node, yaml.MappingNode)]


def _json_problem(text: str, origin: Origin) -> str | None:
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        where = f"{origin.file}:{origin.line(error.lineno - 1)}"
        rest = text[error.pos :].partition("\n")[0][:30].rstrip()
        return (
            f"{where}: not valid JSON: {error.msg.removesuffix(' at')} at {repr(rest) if rest else 'the end'}"
        )
    return None


def _yaml_problem(error: Exception, origin: Origin) -> str:
    if not isinstance(error, yaml.YAMLError):
        return f"{origin.file}: not valid YAML: an escape names no character"
    if isinstance(error, yaml.MarkedYAMLError):
        for mark in {error.context_mark, error.problem_mark}:
            if mark:
                mark.line = origin.line(mark.line) - 1
    return settings.describe_syntax_error(error, origin.file)
