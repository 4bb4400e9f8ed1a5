"""A container image with only busybox in it, made without a registry or a builder."""

import hashlib
import io
import json
import tarfile
from collections.abc import Mapping
from pathlib import Path

NAME = "localhost/busybox:lab"
"""It sleeps, so it serves as the pause image too. With the guest's /usr mounted, it runs what is there."""


def write_archive(busybox: Path, target: Path) -> None:
    """In the format of `docker save`."""
    layer = _tar(
        {"bin/busybox": busybox.read_bytes(), "etc/libibverbs.d/rxe.driver": b"driver rxe\n"},
        links={"bin/sh": "busybox", "lib": "usr/lib", "lib64": "usr/lib64"},
    )
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Cmd": ["/bin/busybox", "sleep", "2147483647"], "Env": ["PATH=/usr/bin:/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [NAME], "Layers": ["layer.tar"]}]
    documents = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    target.write_bytes(_tar({"layer.tar": layer, **documents}, links={}))


def _tar(files: Mapping[str, bytes], links: Mapping[str, str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
        for name, destination in links.items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, destination
            archive.addfile(member)
    return buffer.getvalue()
