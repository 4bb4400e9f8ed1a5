"""Builds the stand-in libnvidia-ml, and steers it through its control files."""

import functools
import os
import platform
import shutil
import subprocess
from hashlib import sha256
from pathlib import Path

from numafit.errors import NumafitError
from numafit_lab import cache
from numafit_lab.console import say
from numafit_lab.sysfs.gpus import NVML_STATE

_SOURCE = Path(__file__).with_name("nvml.c")
_LIBRARY = "libnvidia-ml.so.1"


class _NotBuiltError(NumafitError):
    pass


@functools.cache
def library_folder() -> Path | None:
    """Where the built library lies; None, with the reason on stderr, if it cannot be built."""
    name = f"nvml-{platform.machine()}-{sha256(_SOURCE.read_bytes()).hexdigest()[:12]}"
    try:
        return cache.entry(name, _compile)
    except _NotBuiltError as error:
        say(f"going on without the stand-in NVML, so GPUs are read from sysfs and /proc only: {error}")
        return None


def _compile(folder: Path) -> None:
    if shutil.which("cc") is None:
        raise _NotBuiltError("there is no C compiler (cc) on the PATH")
    command = ["cc", "-shared", "-fPIC", "-O1", f"-Wl,-soname,{_LIBRARY}", "-o", _LIBRARY, str(_SOURCE)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise _NotBuiltError(f"cc failed: {result.stderr.strip()}")


def environment(root: Path) -> dict[str, str]:
    """What a new process needs for pynvml to see the GPUs under `root`. Empty without a compiler."""
    folder = library_folder()
    if folder is None:
        return {}
    search = filter(None, (str(folder), os.environ.get("LD_LIBRARY_PATH")))
    return {"LD_LIBRARY_PATH": ":".join(search), "NUMAFIT_LAB_NVML_ROOT": str(root.absolute())}


def set_lost(root: Path, address: str, lost: bool = True) -> None:
    """Makes every call on the GPU at this PCI address fail with GPU_IS_LOST."""
    _control(root, f"{address}/lost", "" if lost else None)


def set_mig(root: Path, address: str, enabled: bool = True) -> None:
    _control(root, f"{address}/mig", "" if enabled else None)


def set_init_error(root: Path, code: int | None) -> None:
    """Makes nvmlInit fail with this NVML error code, or with None succeed again."""
    _control(root, "init_error", None if code is None else str(code))


def set_hang(root: Path, function: str | None) -> None:
    """Blocks the calls whose C name starts with `function` (`nvml` for all), until set to None."""
    _control(root, "hang", function)


def _control(root: Path, name: str, text: str | None) -> None:
    path = root / NVML_STATE / name
    if text is None:
        path.unlink(missing_ok=True)
        return
    (root / NVML_STATE).mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}")
    draft.write_text(text)
    draft.replace(path)
