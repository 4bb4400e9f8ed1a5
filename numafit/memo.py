"""Caches whose keys pass, such as a node's states. Left alone, they would slowly fill with dead entries."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., object])

_CLEARERS: list[Callable[[], None]] = []


def passing(maxsize: int) -> Callable[[Function], Function]:
    """Like `lru_cache`, and emptied by `forget`."""

    def decorate(function: Function) -> Function:
        cached = lru_cache(maxsize)(function)
        _CLEARERS.append(cached.cache_clear)
        return cast(Function, cached)

    return decorate


def forget() -> None:
    """For a daemon to call now and then. What is still in use is worked out once more."""
    for clear in _CLEARERS:
        clear()
