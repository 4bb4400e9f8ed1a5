"""The agent's settings. Every one has a default; docs/configuration.md describes them."""

import os
import socket
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from numafit import address, settings
from numafit.errors import InputError
from numafit_deviceplugins.config import DEFAULT_POOLS, PoolConfig, check_together

Text = Annotated[str, Meta(min_length=1)]
Seconds = Annotated[float, Meta(ge=0.1, le=86400)]


class KubeletConfig(Struct, frozen=True, rename="camel"):
    root_dir: Text = "/var/lib/kubelet"
    # The kubelet keeps this path whatever its --root-dir.
    device_plugin_dir: Text = "/var/lib/kubelet/device-plugins"
    config_source: Literal["auto", "configz", "file"] = "auto"
    configz_url: Text | None = None
    config_file: Text | None = None
    config_dir: Text | None = None

    def __post_init__(self) -> None:
        if self.configz_url and not (
            self.configz_url.startswith("https://") and urlsplit(self.configz_url).hostname
        ):
            raise ValueError(f"configzUrl: {self.configz_url!r} is not an https:// address")


class LogConfig(Struct, frozen=True, rename="camel"):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["json", "text"] = "json"


class Config(Struct, frozen=True, rename="camel"):
    version: Annotated[int, Meta(ge=1, le=1)] = 1
    node_name: Text | None = None
    kubeconfig: Text | None = None
    root: Text = "/"
    listen: Text = ":9717"
    resync_seconds: Seconds = 30.0
    hardware_poll_seconds: Seconds = 1.0
    kubelet: KubeletConfig = KubeletConfig()
    log: LogConfig = LogConfig()
    pools: tuple[PoolConfig, ...] = DEFAULT_POOLS

    def __post_init__(self) -> None:
        try:
            address.parse(self.listen)
        except ValueError as error:
            raise ValueError(f"listen: {error}") from error
        check_together(self.pools)


def load(path: Path | None) -> Config:
    if path is None:
        return Config()
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from error
    return settings.parse(data, Config, source=str(path))


def node_name(config: Config) -> str:
    """The last resort is the kubelet's own default."""
    return config.node_name or os.environ.get("NODE_NAME") or socket.gethostname().lower()
