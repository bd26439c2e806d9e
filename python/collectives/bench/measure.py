"""Time and memory."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

Run = Callable[[], object]
Result = TypeVar("Result")


def microseconds(
    runs: Mapping[str, Run], iterations: int, warmups: int, align: Run = lambda: None
) -> dict[str, float]:
    """The time of one call of each run: the median of up to five rounds' means.

    Runs take turns, so a change in the machine's speed reaches all alike. `align` starts each turn.
    """
    for run in runs.values():
        for _ in range(warmups):
            run()
    rounds = min(5, iterations)
    means: dict[str, list[float]] = {name: [] for name in runs}
    for index in range(rounds):
        calls = len(range(index, iterations, rounds))
        for name, run in runs.items():
            if warmups:
                run()  # The last turn has cooled this one's caches.
            align()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            means[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(times) for name, times in means.items()}


def _status(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    if not match:
        raise OSError(f"/proc/self/status has no {field}")
    return int(match[1]) << 10


def added_memory(action: Callable[[], Result]) -> tuple[Result, int | None]:
    """Its result, and the bytes it adds to resident memory at its peak, if the kernel tells."""
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise freed pages are reused, and not counted.
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = _status("VmHWM")
    except OSError:
        return action(), None
    result = action()
    return result, max(_status("VmHWM") - before, 0)
