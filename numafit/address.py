"""Addresses to listen on."""


def parse(text: str) -> tuple[str, int]:
    """The host and port of `host:port`, `[v6]:port`, `:port` or `port`. An empty host means all addresses."""
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdecimal() and int(port) <= 65535):
        raise ValueError(f"{text!r} is not an address such as :9717 or 127.0.0.1:9717")
    return host.removeprefix("[").removesuffix("]"), int(port)
