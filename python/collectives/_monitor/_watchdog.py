"""The one thread that looks at what the process is waiting for, so that calls pay nothing.

A watch is a generator, which takes a look and then yields the seconds until its next one. The
watchdog holds it weakly, so a watch also ends with its owner.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import TypeAlias

from collectives._process import state

Watch: TypeAlias = Iterator[float]

_LONGEST_SLEEP_S = 1.0
_STOPPING_S = 2.0


def add(watch: Watch) -> None:
    with state.lock:
        state.watches[watch] = 0
        state.watches_changed.set()
        if state.watchdog is None:
            thread = threading.Thread(target=_run, name="densecoll-watchdog", daemon=True)
            with contextlib.suppress(RuntimeError):  # The job works without being watched.
                thread.start()
                state.watchdog = thread


@contextlib.contextmanager
def running(watch: Watch) -> Iterator[None]:
    add(watch)
    try:
        yield
    finally:
        with state.lock:
            state.watches.pop(watch, None)


def stop() -> None:
    with state.lock:
        state.watches.clear()
        state.watches_changed.set()
        thread = state.watchdog
    if thread:
        thread.join(_STOPPING_S)


def _run() -> None:
    while (pause := _run_the_next()) is not None:
        state.watches_changed.wait(pause)


def _run_the_next() -> float | None:
    """Returns how long to sleep, or None when there is no watch left."""
    with state.lock:
        state.watches_changed.clear()
        watch, due = min(state.watches.items(), key=lambda item: item[1], default=(None, 0))
        if watch is None:
            state.watchdog = None
            return None
    if (early := due - time.monotonic()) > 0:
        return min(early, _LONGEST_SLEEP_S)
    due = time.monotonic() + next(watch, math.inf)
    with state.lock:
        if state.watches.pop(watch, None) is not None and due < math.inf:
            state.watches[watch] = due
    return 0
