"""A lock on the state folder, by which a clean-up knows that no agent is running."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def announced(state: Path) -> Iterator[None]:
    """For an agent. Any number can hold it, and one without a state folder runs all the same."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            state.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_locked(state, fcntl.LOCK_SH))
        yield


def alone(state: Path) -> contextlib.AbstractContextManager[None]:
    """Entering it raises BlockingIOError while an agent runs, or another OSError."""
    return _locked(state, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
