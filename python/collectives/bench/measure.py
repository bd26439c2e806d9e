"""Measures the time and the memory that a call takes."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from collectives.bench import noise
from collectives.bench.arguments import Plan

Run = Callable[[], object]
Result = TypeVar("Result")
_OVER_RANKS: dict[str, Callable[[list[float]], float]] = {
    "first": lambda times: times[0],
    "mean": statistics.fmean,
    "fastest": min,
    "slowest": max,
}


@dataclass(frozen=True)
class Timing:
    """The time of one call. The fields are keys of a row."""

    time_us: float
    least_us: float  # Of any round on any rank.
    greatest_us: float
    spread: float | None  # The slowest round less the fastest, over the median. None for one round.
    waiting_share: float  # Of the time, that the worst-served rank was kept waiting for a core.

    @staticmethod
    def of(by_rank: list[list[float]], average: str, waiting_share: float = 0) -> "Timing":
        """From each rank's mean time in each round."""
        combine = _OVER_RANKS[average]
        rounds = [combine(list(times)) for times in zip(*by_rank, strict=True)]
        return Timing(
            combine([statistics.median(times) for times in by_rank]),
            min(map(min, by_rank)),
            max(map(max, by_rank)),
            (max(rounds) - min(rounds)) / statistics.median(rounds) if len(rounds) > 1 else None,
            waiting_share,
        )


def choose_device(kind: str, local_rank: int = 0) -> torch.device:
    """Returns this rank's device, and makes a GPU the current one."""
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError("densecoll: --device cuda needs a GPU, and torch finds none.")
    torch.cuda.set_device(local_rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def over_ranks(value: float, op: Any) -> float:
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, op)
    return tensor.item()


def _on_host(run: Run, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) * 1e6


def _on_stream(run: Run, calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()  # Keeps the stream busy while the first timed call is launched.
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def _blocking(run: Run, device: torch.device, barrier: bool) -> Run:
    def call() -> None:
        run()
        if device.type == "cuda":
            torch.cuda.synchronize()
        if barrier:
            dist.barrier()

    return call


def timings(
    runs: Mapping[str, Run], plan: Plan, device: torch.device, alone: bool = False
) -> dict[str, Timing]:
    """Times the runs in up to five rounds, with the other ranks unless this process is `alone`.

    Runs take turns, so a change in the machine's speed reaches all alike.
    """
    if plan.blocking:
        barrier = plan.blocking != 2 and not alone
        runs = {name: _blocking(run, device, barrier) for name, run in runs.items()}
    for run in runs.values():
        for _ in range(plan.warmups):
            run()
    rounds = min(5, plan.iterations)
    timer = _on_host if device.type == "cpu" or plan.blocking else _on_stream
    means: dict[str, list[float]] = {name: [] for name in runs}
    waits = {name: noise.WaitForCore() for name in runs}
    for index in range(rounds):
        calls = len(range(index, plan.iterations, rounds))
        for name, run in runs.items():
            with waits[name]:
                if plan.warmups:
                    run()  # The last turn has cooled this one's caches.
                if not alone:
                    dist.barrier()
                means[name].append(timer(run, calls) / calls)
    mine = torch.tensor([[*means[name], waits[name].share] for name in runs], dtype=torch.float64)
    tables = [mine] if alone else [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    if not alone:
        dist.all_gather(tables, mine)
    return {
        name: Timing.of(table[:, :-1].tolist(), plan.average, float(table[:, -1].max()))
        for name, table in zip(runs, torch.stack(tables, dim=1), strict=True)
    }


def _status(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    if not match:
        raise OSError(f"/proc/self/status has no {field}")
    return int(match[1]) << 10


def added_memory(action: Callable[[], Result]) -> tuple[Result, int | None]:
    """The action's result, and its peak addition to resident memory, if the kernel reports that."""
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise freed pages are reused, and not counted.
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = _status("VmHWM")
    except OSError:
        return action(), None
    result = action()
    return result, max(_status("VmHWM") - before, 0)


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
    most = over_ranks(-1 if added is None else added, dist.ReduceOp.MAX)
    return result, None if most < 0 else int(most)
