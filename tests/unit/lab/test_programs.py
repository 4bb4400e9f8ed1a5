"""Where the lab's programs come from. Scripts that print a version stand for them."""

import functools
import hashlib
import http.server
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from numafit.errors import NumafitError
from numafit_lab import cache, programs, releases

COPY = f"{shutil.which('cp')} -r"


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def write_programs(folder, origin, kubernetes="1.34.1"):
    for name in programs.NAMES:
        version = "etcd Version: 3.5.0" if name == "etcd" else f"Kubernetes v{kubernetes}"
        write_script(folder / name, f"echo {version} # {origin}")


def origins(paths):
    return {name: path.read_text().split()[-1] for name, path in paths.items()}


def all_from(origin):
    return dict.fromkeys(programs.NAMES, origin)


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture(autouse=True)
def path_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    return tmp_path / "bin"


@pytest.fixture
def site(tmp_path):
    """A folder laid out as the two projects publish their releases."""
    site = tmp_path / "site"
    binaries = site / f"kubernetes/v{releases.KUBERNETES_VERSION}/bin/linux/{releases.architecture()}"
    write_programs(binaries, "release")
    for name in releases.KUBERNETES_PROGRAMS:
        (binaries / f"{name}.sha256").write_text(sha256(binaries / name))
    stem = f"etcd-v{releases.ETCD_VERSION}-linux-{releases.architecture()}"
    archive = site / f"etcd/v{releases.ETCD_VERSION}/{stem}.tar.gz"
    archive.parent.mkdir(parents=True)
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(binaries / "etcd", f"{stem}/etcd")
    other = sha256(binaries / "etcd")
    archive.with_name("SHA256SUMS").write_text(f"{other}  other.zip\n{sha256(archive)}  {archive.name}\n")
    return site


@pytest.fixture
def sources(site):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        base = f"http://127.0.0.1:{server.server_port}"
        yield releases.Sources(f"{base}/kubernetes", f"{base}/etcd")
        server.shutdown()


@pytest.fixture
def conda_calls(tmp_path, path_folder):
    """Puts a `mamba` on the PATH, and gives the file in which it notes its arguments."""
    write_programs(tmp_path / "packages/bin", "conda")
    write_script(path_folder / "mamba", f'echo "$@" >> {tmp_path}/calls; {COPY} {tmp_path}/packages "$3"')
    return tmp_path / "calls"


def test_the_path_comes_first(path_folder, conda_calls, sources):
    write_programs(path_folder, "path")
    assert origins(programs.locate(sources)) == all_from("path")
    assert not conda_calls.exists()


@pytest.mark.parametrize("body", ["echo Client Version: v1.32.4", "echo v1.340.0", "echo hello", "exit 1"])
def test_a_program_on_the_path_that_does_not_fit_is_passed_over(path_folder, conda_calls, sources, body):
    write_programs(path_folder, "path")
    write_script(path_folder / "kubectl", body)
    assert origins(programs.locate(sources)) == all_from("path") | {"kubectl": "conda"}


def test_concurrent_set_ups_fetch_once_from_conda_forge(conda_calls, sources):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(programs.locate, [sources] * 4))
    assert [origins(paths) for paths in results] == [all_from("conda")] * 4
    (call,) = conda_calls.read_text().splitlines()
    assert "--override-channels --channel conda-forge" in call


def test_releases_come_last(path_folder, sources, capsys):
    write_script(path_folder / "micromamba", "echo nothing provides etcd >&2; exit 1")
    assert origins(programs.locate(sources)) == all_from("release")
    assert "nothing provides etcd" in capsys.readouterr().err


@pytest.mark.parametrize("damaged", ["kubelet", "etcd-*.tar.gz"])
def test_a_checksum_mismatch_leaves_nothing_in_the_cache(site, sources, damaged):
    (path,) = site.rglob(damaged)
    path.write_bytes(path.read_bytes() + b"\n")
    with pytest.raises(NumafitError, match=f"checksum mismatch: .*/{path.name} has SHA-256 {sha256(path)}"):
        programs.locate(sources)
    assert [entry for entry in cache.folder().iterdir() if entry.is_dir()] == []


def test_a_release_without_a_checksum_is_refused(site, sources):
    next(site.rglob("kubectl.sha256")).write_text("<html>Please sign in</html>")
    with pytest.raises(NumafitError, match=r"no checksum for kubectl.*install micromamba"):
        programs.locate(sources)


def test_what_an_interrupted_set_up_left_is_discarded():
    write_script(cache.folder() / "thing.partial/half", "")
    folder = cache.entry("thing", lambda draft: (draft / "whole").touch())
    assert [path.name for path in folder.iterdir()] == ["whole"]
