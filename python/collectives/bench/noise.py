"""Finds the signs that the benchmark's times should not be trusted."""

import os
import time
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]

_MOST_SPREAD = 0.5
_MOST_WAITING = 0.1
_MOST_INVERSION = 2  # How much longer than a larger size a smaller one may take.
# Rows that agree in these differ only in their size.
_SERIES = (
    "collective parallelism kernel type redop root layout dim from_dim to_dim batch backend hook"
)


def _ticks() -> tuple[int, int]:
    """The host's idle time and all of its time, over all cores."""
    fields = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    return fields[3] + fields[4], sum(fields)


def load() -> dict[str, Any]:
    """This host's cores, and how many are busy while this process sleeps for a moment.

    The load average would still count the last minute's work, such as the import of torch.
    """
    before, cores = _ticks(), os.cpu_count() or 1
    time.sleep(0.1)
    idle, total = (now - then for now, then in zip(_ticks(), before, strict=True))
    return {"cores": cores, "busy_cores": round(cores * (1 - idle / total), 1) if total else 0.0}


def clocks() -> torch.Tensor:
    """In nanoseconds, how long this thread could have run but had no core, and the time."""
    file = Path("/proc/thread-self/schedstat")
    waited = int(file.read_text().split()[1]) if file.exists() else 0
    return torch.tensor([waited, time.perf_counter_ns()])


def before_running(setup: dict[str, Any]) -> list[str]:
    busy, cores = setup.get("busy_cores", 0), setup.get("cores", 1)
    if busy <= max(0.5, cores / 10):
        return []
    return [f"the machine is loaded: other work keeps {busy} of its {cores} cores busy."]


def is_unsteady(row: Row) -> bool:
    return bool((row.get("spread") or 0) > _MOST_SPREAD)


def _worst_inversion(rows: list[Row]) -> tuple[Row, Row] | None:
    """The row that took longest against a larger one of its series, and that one."""
    quickest: dict[tuple[Any, ...], Row] = {}
    worst, pair = float(_MOST_INVERSION), None
    for row in sorted(rows, key=lambda row: -row["size"]):
        key = tuple(row.get(name) for name in _SERIES.split())
        larger = quickest.setdefault(key, row)
        ratio = row["time_us"] / larger["time_us"]
        if ratio < 1:
            quickest[key] = row
        elif ratio > worst and 2 * row["size"] <= larger["size"]:
            worst, pair = ratio, (row, larger)
    return pair


def after_running(rows: list[Row]) -> list[str]:
    found = []
    # A peer's own threads can keep its caller waiting on a machine that is otherwise idle.
    ours = [row for row in rows if row.get("backend", "densecoll") == "densecoll"]
    if waits := [row["waiting_share"] for row in ours if row["waiting_share"] > _MOST_WAITING]:
        found.append(
            f"the machine is loaded, or has too few cores: in {len(waits)} of densecoll's "
            f"{len(ours)} rows a rank waited for a core, for up to {max(waits):.0%} of the time."
        )
    if unsteady := sum(map(is_unsteady, rows)):
        found.append(
            f"the rounds disagree by over {_MOST_SPREAD:.0%} in {unsteady} of {len(rows)} rows, "
            "which are marked with !. Raise -n and -w, or use a quieter machine."
        )
    if pair := _worst_inversion(rows):
        small, large = pair
        keys = ("collective", "parallelism", "kernel", "layout", "backend")
        found.append(
            f"{small['size']} B took {small['time_us']:.0f} us, but {large['size']} B only "
            f"{large['time_us']:.0f} us ({', '.join(small[key] for key in keys if key in small)}). "
            "Run it again before relying on either."
        )
    return found
