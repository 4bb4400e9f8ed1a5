"""Finds etcd and Kubernetes: on the PATH, else from conda-forge, else from the official releases."""

import os
import platform
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from numafit.errors import NumafitError
from numafit_lab import cache, conda, releases
from numafit_lab.console import say
from numafit_lab.releases import KUBERNETES_PROGRAMS, KUBERNETES_VERSION

NAMES = ("etcd", *KUBERNETES_PROGRAMS)
_KUBERNETES_MINOR = tuple(int(part) for part in KUBERNETES_VERSION.split(".")[:2])
_OLDEST_ETCD = (3, 4)


def locate(sources: releases.Sources = releases.OFFICIAL) -> dict[str, Path]:
    """Program name -> path. Fetches into the cache if the PATH lacks any of them."""
    with ThreadPoolExecutor() as pool:
        found = dict(zip(NAMES, pool.map(_on_path, NAMES), strict=True))
    entry = f"kubernetes-{KUBERNETES_VERSION}-{platform.machine()}"
    paths = {
        name: path or cache.entry(entry, lambda folder: _fetch(folder, sources)) / name
        for name, path in found.items()
    }
    for path in paths.values():
        if not os.access(path, os.X_OK):
            raise NumafitError(f"{path} is missing or cannot be run; remove {path.parent} and try again")
    return paths


def _on_path(name: str) -> Path | None:
    candidates = (shutil.which(name, path=folder) for folder in os.get_exec_path())
    # /bin and /usr/bin are often one folder, and asking a program for its version is slow.
    distinct = {os.path.realpath(path): Path(path).absolute() for path in candidates if path}
    return next((path for path in distinct.values() if _fits(path)), None)


def _fits(program: Path) -> bool:
    arguments = ["version", "--client"] if program.name == "kubectl" else ["--version"]
    try:
        result = subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            # Some vendors' kubectl asks the current cluster for its version even so.
            env={**os.environ, "KUBECONFIG": os.devnull},
            timeout=30,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return False
    match = re.search(rb"(\d+)\.(\d+)\.\d+", result.stdout)
    if match is None:
        return False
    version = int(match[1]), int(match[2])
    return version >= _OLDEST_ETCD if program.name == "etcd" else version == _KUBERNETES_MINOR


def _fetch(folder: Path, sources: releases.Sources) -> None:
    for client in conda.clients():
        say(f"fetching Kubernetes {KUBERNETES_VERSION} and etcd from conda-forge with {client}")
        try:
            _from_conda_forge(client, folder)
            _verify(folder)
        except NumafitError as error:
            say(f"{client} did not deliver: {error}")
        else:
            return
    say(f"downloading the official releases of Kubernetes {KUBERNETES_VERSION} and etcd")
    try:
        releases.download(folder, sources)
        _verify(folder)
    except NumafitError as error:
        raise NumafitError(
            f"{error}. The lab needs {', '.join(NAMES)}: install micromamba, or put Kubernetes "
            f"{KUBERNETES_VERSION.rpartition('.')[0]} and etcd 3.4 or later on the PATH"
        ) from error


def _from_conda_forge(client: str, folder: Path) -> None:
    packages = [f"kubernetes-{part}={KUBERNETES_VERSION}" for part in ("server", "node", "client")]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        prefix = Path(scratch, "env")
        conda.install(client, prefix, [*packages, "etcd>=3.4"])
        try:
            for name in NAMES:
                (prefix / "bin" / name).resolve(strict=True).replace(folder / name)
        except OSError as error:
            raise NumafitError(str(error)) from error


def _verify(folder: Path) -> None:
    if unfit := [name for name in NAMES if not _fits(folder / name)]:
        raise NumafitError(f"what was fetched does not run here, or has another version: {', '.join(unfit)}")
