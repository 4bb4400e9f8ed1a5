"""The way into the lab: fetch what it needs while there is a network, then enter its namespaces."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from numafit_lab import isolation, nvml, programs

# Saves asking each program for its version again inside.
_PROGRAMS_VARIABLE = "NUMAFIT_LAB_PROGRAMS"


def located_programs() -> dict[str, Path]:
    if isolation.inside() and _PROGRAMS_VARIABLE in os.environ:
        return {name: Path(path) for name, path in json.loads(os.environ[_PROGRAMS_VARIABLE]).items()}
    return programs.locate()


def execute(command: Sequence[str]) -> NoReturn:
    """Replaces this process with the command, run in new lab namespaces."""
    isolation.check()
    paths = json.dumps({name: str(path) for name, path in located_programs().items()})
    isolation.execute(command, {**os.environ, _PROGRAMS_VARIABLE: paths})


def ensure_inside() -> None:
    """Starts this Python program again inside the lab's namespaces, unless it is there already."""
    if not isolation.inside():
        execute([sys.executable, *sys.orig_argv[1:]])


def set_up() -> dict[str, Path]:
    """Fills the cache. Returns where each program lies, and the stand-in NVML if it could be built."""
    paths = programs.locate()
    if folder := nvml.library_folder():
        paths["nvml"] = folder
    return paths
