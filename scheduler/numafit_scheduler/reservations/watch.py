"""Keeps a cache's reservations current."""

import time
from collections.abc import Callable

from numafit.kube.client import ApiError, Client
from numafit.kube.mirror import Mirror, reduced
from numafit_scheduler.cache import Cache
from numafit_scheduler.reservations import stored
from numafit_scheduler.reservations.keeps import Keep


class Watch:
    def __init__(self, api: Client, cache: Cache, on_sync: Callable[[], None] = lambda: None) -> None:
        self._cache = cache
        self._mirror: Mirror[Keep | None] = Mirror(
            api,
            stored.PATH,
            reduced(stored.Reservation, stored.keep_of),
            on_change=self._on_keep,
            on_sync=on_sync,
        )
        self._mirror.hurry(True)

    def problem(self) -> str | None:
        """Without the CRD there are no reservations. After any other failure there may be."""
        return None if self._mirror.status == 404 else self._mirror.problem

    async def run(self) -> None:
        await self._mirror.run()

    async def list_once(self) -> bool:
        """For a command, which does without them if it may not look. Returns whether it may."""
        try:
            await self._mirror.list()
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            return error.status == 404
        return True

    def expire(self) -> None:
        """By our own clock, so that no room stays reserved because the queue controller is down."""
        now = time.time()
        for keep in [keep for keep in self._cache.keeps if keep.expires <= now]:
            self._cache.on_keep(keep, None)

    def _on_keep(self, old: Keep | None, new: Keep | None) -> None:
        self._cache.on_keep(old, new if new and new.expires > time.time() else None)
