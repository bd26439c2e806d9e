"""Measures the time and the memory that a call takes."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from collectives._harness.operations import Run
from collectives.bench import job, noise
from collectives.bench.arguments import Plan
from collectives.bench.noise import Row

Result = TypeVar("Result")
# In the order of nccl-tests' -a.
AVERAGES: dict[str, Callable[[Sequence[float]], float]] = {
    "first": lambda times: times[0],
    "mean": statistics.fmean,
    "fastest": min,
    "slowest": max,
}


def summary(by_rank: Sequence[Sequence[float]], waits: Sequence[float], average: int) -> Row:
    """From each rank's mean time in each round, and the share of it spent waiting for a core."""
    combine = [*AVERAGES.values()][average]
    rounds = [combine(times) for times in zip(*by_rank, strict=True)]
    spread = (max(rounds) - min(rounds)) / statistics.median(rounds)
    return {
        "time_us": combine([statistics.median(times) for times in by_rank]),
        "least_us": min(map(min, by_rank)),
        "greatest_us": max(map(max, by_rank)),
        "spread": spread if len(rounds) > 1 else None,
        "waiting_share": max(waits),
    }


def _on_host(run: Run, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) * 1e6


def _on_stream(run: Run, calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()  # Keeps the stream busy while the first timed call is launched.
    start.record()
    _on_host(run, calls)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def _blocking(run: Run, device: torch.device, barrier: bool) -> Run:
    def call() -> None:
        run()
        if device.type == "cuda":
            torch.cuda.synchronize()
        if barrier:
            job.barrier()

    return call


def timings(runs: Sequence[Run], plan: Plan, device: torch.device) -> list[Row]:
    """Times the runs in up to five rounds. They take turns, so a change of speed reaches all."""
    if plan.blocking:
        runs = [_blocking(run, device, barrier=plan.blocking != 2) for run in runs]
    for run in runs:
        _on_host(run, plan.warmups)
    rounds = min(5, plan.iterations)
    timer = _on_host if device.type == "cpu" or plan.blocking else _on_stream
    means: list[list[float]] = [[] for _ in runs]
    clocks = torch.zeros(len(runs), 2, dtype=torch.int64)
    for index in range(rounds):
        calls = len(range(index, plan.iterations, rounds))
        for run, times, clock in zip(runs, means, clocks, strict=True):
            clock -= noise.clocks()
            if plan.warmups:
                run()  # The last turn has cooled this one's caches.
            job.barrier()
            times.append(timer(run, calls) / calls)
            clock += noise.clocks()
    return [
        summary(job.from_all(times), job.from_all(waited / elapsed), plan.average)
        for times, (waited, elapsed) in zip(means, clocks.tolist(), strict=True)
    ]


def compared(contenders: Sequence[tuple[Row, Run]], plan: Plan, device: torch.device) -> list[Row]:
    """Adds to each row the times of its run, and their ratio to those of the first."""
    timed = timings([run for _, run in contenders], plan, device)
    return [
        row | times | {"time_over_densecoll": times["time_us"] / timed[0]["time_us"]}
        for (row, _), times in zip(contenders, timed, strict=True)
    ]


def proc_bytes(file: str, field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc", file).read_text())
    if not match:
        raise OSError(f"/proc/{file} has no {field}")
    return int(match[1]) << 10


def added_memory(action: Callable[[], Result]) -> tuple[Result, int | None]:
    """The action's result, and its peak addition to resident memory, if the kernel reports that."""
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise freed pages are reused, and not counted.
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = proc_bytes("self/status", "VmHWM")
    except OSError:
        return action(), None
    result = action()
    return result, max(proc_bytes("self/status", "VmHWM") - before, 0)


def most_added_memory(
    action: Callable[[], Result], device: torch.device
) -> tuple[Result, int | None]:
    """added_memory() of the rank that adds most. On a GPU it is the peak of torch's allocator."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = action()
        added: int | None = torch.cuda.max_memory_allocated() - before
    else:
        result, added = added_memory(action)
    return result, max((each for each in job.from_all(added) if each is not None), default=None)
