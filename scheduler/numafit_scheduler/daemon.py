"""Wires the extender's parts together, and runs them until a signal comes."""

import asyncio
import gc
import logging
import signal
from pathlib import Path

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector

from numafit.kube import endpoints
from numafit.kube.client import Client
from numafit_scheduler import metrics, routes
from numafit_scheduler.cache import Cache
from numafit_scheduler.extender import Extender
from numafit_scheduler.settings import Settings
from numafit_scheduler.sources import Sources

log = logging.getLogger(__name__)


async def run(settings: Settings, kubeconfig: Path | None) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    # A full collection of a large cluster's cache would stall a filter call for a tenth of a second.
    gc.set_threshold(50_000, 20, 100)
    async with Client(kubeconfig, user_agent="numafit-scheduler") as api:
        extender = Extender(settings, api, lambda: sources.problem())

        def on_sync() -> None:
            if not sources.problem():
                extender.cache.prepare()
                gc.collect()
                gc.freeze()
                log.info(
                    "ready",
                    extra={"nodes": len(extender.cache.index.nodes), "pods": len(sources.pods.objects)},
                )

        sources: Sources = Sources(api, extender.cache, on_pod=extender.on_pod, on_sync=on_sync)
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(metrics.Scraped(extender, settings.scheduler_name))
        durations = Histogram(
            "numafit_scheduler_request_duration_seconds",
            "Time to answer kube-scheduler.",
            ["verb"],
            buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.15, 0.5, 1, 5),
            registry=registry,
        )
        verbs = routes.application(
            extender,
            problem=sources.problem,
            watched=lambda namespace, name: sources.pods.objects.get((namespace, name)),
            on_served=lambda verb, seconds: durations.labels(verb).observe(seconds),
        )
        status = endpoints.application(lambda: filter(None, [sources.problem()]), registry)
        async with (
            endpoints.serving(verbs, settings.extender_address),
            endpoints.serving(status, settings.listen),
            asyncio.TaskGroup() as group,
        ):
            log.info("started", extra={"extender": settings.extender_address, "listen": settings.listen})
            parts = (
                sources.follow(),
                extender.waker.run(extender.cache),
                _keep_house(extender.cache, sources),
            )
            tasks = [group.create_task(part) for part in parts]
            await stop.wait()
            for task in tasks:
                task.cancel()
    log.info("stopped")


async def _keep_house(cache: Cache, sources: Sources) -> None:
    while True:
        await asyncio.sleep(0.5)
        if not sources.problem():
            cache.expire()
