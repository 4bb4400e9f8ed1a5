"""Keys, tokens and roles for one cluster. None of them outlives it."""

import base64
import secrets
from pathlib import Path

from numafit_lab.api import Json

AGENT_USER = "numafit-agent"
EXTENDER_USER = "numafit-scheduler"
_RBAC = "rbac.authorization.k8s.io"
_NRTS = {"apiGroups": ["topology.node.k8s.io"], "resources": ["noderesourcetopologies"]}

RULES: dict[str, list[Json]] = {
    AGENT_USER: [
        {"apiGroups": [""], "resources": ["pods", "nodes"], "verbs": ["get", "list", "watch"]},
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["patch"]},
        {"apiGroups": [""], "resources": ["nodes/configz"], "verbs": ["get"]},
        {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]},
        {**_NRTS, "verbs": ["get", "list", "watch", "create", "update"]},
    ],
    EXTENDER_USER: [
        {"apiGroups": [""], "resources": ["pods", "nodes"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["patch"]},
        {"apiGroups": [""], "resources": ["pods/binding"], "verbs": ["create"]},
        {**_NRTS, "verbs": ["list", "watch"]},
    ],
}


def role_binding(user: str) -> Json:
    """To the ClusterRole of the same name."""
    return {
        "metadata": {"name": user},
        "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": user},
        "subjects": [{"apiGroup": _RBAC, "kind": "User", "name": user}],
    }


def signing_key() -> str:
    """A P-256 key in PEM, without which the API server will not start.

    RFC 5915 lets the public half be left out, so this is a random number in a fixed frame, and the lab
    needs no cryptography library. With 255 bits the number is below the curve's order.
    """
    number = (secrets.randbits(255) | 1).to_bytes(32, "big")
    der = bytes.fromhex("3031 020101 0420") + number + bytes.fromhex("a00a 0608 2a8648ce3d030107")
    label = "EC PRIVATE KEY"
    return f"-----BEGIN {label}-----\n{base64.encodebytes(der).decode()}-----END {label}-----\n"


def kubeconfig(server: str, ca_file: Path, user: str, token: str) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority": str(ca_file)}}],
        "users": [{"name": user, "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user}}],
        "current-context": "lab",
    }
