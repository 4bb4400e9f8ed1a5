"""Finds the programs that build and check the chart and the image. `numafit lab run` needs none of them."""

import platform
import shutil
from pathlib import Path

from msgspec import Struct

from numafit.errors import NumafitError
from numafit_lab import cache, conda, releases
from numafit_lab.console import say


class Release(Struct, frozen=True):
    """A project's own archive. `{arch}` stands for the processor."""

    url: str
    sums_url: str
    member: str


class Tool(Struct, frozen=True):
    package: str
    """On conda-forge."""
    release: Release | None = None
    needs_libraries: bool = False


_HELM = "https://get.helm.sh/helm-v3.19.0-linux-{arch}.tar.gz"
_PROMETHEUS = "https://github.com/prometheus/prometheus/releases/download/v2.53.0"
TOOLS = {
    "helm": Tool("kubernetes-helm>=3.14", Release(_HELM, f"{_HELM}.sha256sum", "linux-{arch}/helm")),
    "promtool": Tool(
        "prometheus>=2.34",
        Release(
            f"{_PROMETHEUS}/prometheus-2.53.0.linux-{{arch}}.tar.gz",
            f"{_PROMETHEUS}/sha256sums.txt",
            "prometheus-2.53.0.linux-{arch}/promtool",
        ),
    ),
    "buildah": Tool("buildah>=1.28", needs_libraries=True),
}


def locate(name: str) -> Path:
    """From the PATH, else from conda-forge, else from the project's releases."""
    if found := shutil.which(name):
        return Path(found).absolute()
    entry = cache.entry(f"{name}-{platform.machine()}", lambda folder: _fetch(name, folder / "env"))
    return entry / "env/bin" / name


def _fetch(name: str, prefix: Path) -> None:
    tool = TOOLS[name]
    for client in conda.clients():
        say(f"fetching {name} from conda-forge with {client}")
        try:
            conda.install(client, prefix, [tool.package], dependencies=tool.needs_libraries)
        except NumafitError as error:
            say(f"{client} did not deliver: {error}")
            shutil.rmtree(prefix, ignore_errors=True)
        else:
            return
    advice = f"install micromamba, or put {name} on the PATH"
    if tool.release is None:
        raise NumafitError(f"cannot find {name}: {advice}")
    say(f"downloading the official release of {name}")
    (prefix / "bin").mkdir(parents=True)
    parts = (tool.release.url, tool.release.sums_url, tool.release.member)
    url, sums_url, member = (part.format(arch=releases.architecture()) for part in parts)
    try:
        releases.take(url, sums_url, member, prefix / "bin" / name)
    except NumafitError as error:
        raise NumafitError(f"{error}; {advice}") from error
