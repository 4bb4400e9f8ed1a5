"""The three collections that the view of a cluster is built from."""

import asyncio
from collections.abc import Callable
from typing import Any

from numafit.eligibility import NodeFacts
from numafit.kube.client import ApiError, Client
from numafit.kube.mirror import Mirror, reduced
from numafit.nrt import schema
from numafit_scheduler import objects
from numafit_scheduler.cache import Cache
from numafit_scheduler.objects import PodRecord


class Sources:
    def __init__(
        self,
        api: Client,
        cache: Cache,
        *,
        on_pod: Callable[[PodRecord | None, PodRecord | None], None] | None = None,
        on_sync: Callable[[], None] = lambda: None,
        on_node: Callable[[NodeFacts | None, NodeFacts | None], None] | None = None,
    ) -> None:
        topologies = reduced(objects.Topology, objects.published)
        nodes = reduced(objects.Node, objects.node_facts)
        pods = objects.decode_pod
        self.pods = Mirror(api, "/api/v1/pods", pods, on_change=on_pod or cache.on_pod, on_sync=on_sync)
        self._topologies = Mirror(api, schema.PATH, topologies, on_change=cache.on_topology, on_sync=on_sync)
        self._mirrors: list[Mirror[Any]] = [
            self.pods,
            Mirror(api, "/api/v1/nodes", nodes, on_change=on_node or cache.on_node, on_sync=on_sync),
            self._topologies,
        ]

    def problem(self) -> str | None:
        """Why the cache may be out of date."""
        return next((mirror.problem for mirror in self._mirrors if mirror.problem), None)

    async def list_once(self) -> None:
        """NRTs come last, so that they include the pods that were listed."""
        for mirror in self._mirrors:
            try:
                await mirror.list()
            except ApiError as error:
                if error.status == 404:
                    raise ApiError(
                        "the cluster has no NodeResourceTopology CRD; see docs/install.md", 404
                    ) from error
                raise

    async def catch_up(self) -> None:
        """While `follow` runs, returns when the cache has every binding so far. Bindings change no Node."""
        await asyncio.gather(self.pods.list_again(), self._topologies.list_again())

    async def follow(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for mirror in self._mirrors:
                # No pod is placed meanwhile, and a few extenders make no stampede.
                mirror.hurry(True)
                tasks.create_task(mirror.run())
