"""One look at the cluster, through the extender's own sources."""

import contextlib
import importlib
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path
from urllib.parse import quote

from numafit.errors import InputError
from numafit.kube.client import ApiError, Client
from numafit.kube.meta import Object
from numafit_scheduler.cache import Cache
from numafit_scheduler.explain.subject import GatedSpec, Status, Subject
from numafit_scheduler.sources import Sources

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_HINTS = {
    401: "the API server does not accept your credentials",
    403: "you need to list pods in all namespaces, nodes and noderesourcetopologies, and to get the pod",
}


class _Pod(Object, frozen=True):
    spec: GatedSpec
    status: Status = Status()


async def cluster(kubeconfig: Path | None) -> Cache:
    async with _connected(kubeconfig) as api:
        return await _listed(api)


async def pod_and_cluster(kubeconfig: Path | None, namespace: str | None, name: str) -> tuple[Subject, Cache]:
    async with _connected(kubeconfig) as api:
        # So that a kubeconfig that cannot be loaded is reported as that.
        await api.authorization()
        namespace = namespace or default_namespace(kubeconfig)
        # First, so that a wrong name costs no list; and again, since it may have been bound meanwhile.
        await _pod(api, namespace, name)
        cache = await _listed(api)
        return await _pod(api, namespace, name), cache


@contextlib.asynccontextmanager
async def _connected(kubeconfig: Path | None) -> AsyncIterator[Client]:
    try:
        async with Client(kubeconfig, user_agent="numafit-cli") as api:
            yield api
    except ApiError as error:
        if error.status in _HINTS:
            raise ApiError(f"{error}; {_HINTS[error.status]}", error.status) from error
        raise


async def _listed(api: Client) -> Cache:
    cache = Cache(time.monotonic)
    await Sources(api, cache).list_once()
    return cache


async def _pod(api: Client, namespace: str, name: str) -> Subject:
    try:
        pod = await api.get(f"/api/v1/namespaces/{quote(namespace, '')}/pods/{quote(name, '')}", _Pod)
    except ApiError as error:
        if error.status == 404:
            raise InputError(f"there is no pod {name} in the namespace {namespace}") from error
        raise
    metadata, spec = pod.metadata, pod.spec
    return Subject(
        "Pod", name, spec, namespace, metadata.annotations, None, spec.gates, metadata.uid, pod.status
    )


def default_namespace(kubeconfig: Path | None) -> str:
    """From where `Client` takes its credentials."""
    path = str(kubeconfig) if kubeconfig else os.environ.get("KUBECONFIG")
    if not path and "KUBERNETES_SERVICE_HOST" in os.environ:
        return _OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else "default"
    _, current = importlib.import_module("kubernetes.aio.config").list_kube_config_contexts(path)
    return str(current["context"].get("namespace") or "default")
