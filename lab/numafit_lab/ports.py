"""TCP ports inside the lab: claiming one, and asking a program's health endpoint."""

import contextlib
import http.client
import ssl

from numafit.errors import NumafitError
from numafit_lab.isolation import STATE

# Below the range for outgoing connections, which could otherwise take the port of a stopped program.
_RANGE = range(20000, 32768)


def claim() -> int:
    """A port that no other cluster in these namespaces has been given, in this process or another."""
    for port in _RANGE:
        with contextlib.suppress(FileExistsError):
            (STATE / "ports" / str(port)).mkdir(parents=True)
            return port
    raise NumafitError("the lab has run out of ports")


def healthy(port: int, path: str, *, tls: bool = False) -> bool:
    """True if the endpoint on the lab's loopback says 200. Raises OSError with whatever else it says."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    if tls:
        # The program makes its certificate in memory, so there is nothing to check it against.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=5, context=context)
    with contextlib.closing(connection):
        connection.request("GET", path)
        response = connection.getresponse()
        if response.status != 200:
            raise OSError(f"{path} says {response.status}: {response.read().decode(errors='replace')}")
    return True
