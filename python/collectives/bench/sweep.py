"""Turns the sizes that were asked for into shapes, and says which could not be had."""

import math
import re
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import collectives
from collectives.bench import tensors
from collectives.bench.arguments import Plan
from collectives.bench.measure import over_ranks

Result = TypeVar("Result")


class Refused(ValueError):
    """A plan that cannot be run. Every rank raises it alike, so only the first prints it."""


def from_all(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_all_ranks(action: Callable[[], Result]) -> Result:
    """The action's result. If it raises OSError on any rank, every rank raises Refused."""
    failure = None
    try:
        result = action()
    except OSError as error:
        failure = str(error)
    for rank, text in enumerate(from_all(failure)):
        if text is not None:
            raise Refused(f"{f'on rank {rank} ' if rank else ''}{text}")
    return result


def ranks_share_a_host() -> bool:
    return len(collectives.info().hosts) <= 1


def _free_memory(device: torch.device, alone: bool) -> float:
    """The bytes that each rank can still allocate."""
    if device.type == "cuda":
        free = float(torch.cuda.mem_get_info(device)[0])
    else:
        match = re.search(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text())
        sharing = 1 if alone else max(map(len, collectives.info().hosts), default=1)
        free = (int(match[1]) << 10) / sharing if match else math.inf
    return free if alone else over_ranks(free, dist.ReduceOp.MIN)


class Sweep:
    """All ranks make one together, unless the process is `alone`, and get the same shapes."""

    def __init__(self, plan: Plan, device: torch.device, alone: bool = False) -> None:
        self._plan = plan
        # An input and an output, the check's expected result and operands, and the peers' copies.
        self._most_bytes = _free_memory(device, alone) / (
            2 + 2 * bool(plan.check) + len(plan.peers)
        )
        self._left_out: dict[str, set[int]] = {}
        self._rounded = False

    def of(
        self,
        dtype: torch.dtype,
        channels: int | None,
        layout: str,
        parts: int = 1,
        sizes_of_parts: bool = False,
    ) -> list[tensors.Shape]:
        """For each size that can be timed, the shape of one of the tensor's equal `parts`."""
        shapes = []
        for size in self._plan.sizes:
            whole = size * parts if sizes_of_parts else size
            count = whole // dtype.itemsize // parts
            if whole > self._most_bytes:
                cause = "too large for the free memory"
            elif count == 0:
                cause = f"less than one element{' for each rank' if parts > 1 else ''}"
            elif shape := tensors.shape_for(count, channels, layout):
                self._rounded |= math.prod(shape) * parts * dtype.itemsize != whole
                shapes.append(shape)
                continue
            else:
                cause = f"no tensor of that size{f' with C={channels}' if channels else ''}"
                cause += f" is {layout}"
            self._left_out.setdefault(cause, set()).add(size)
        return list(dict.fromkeys(shapes))

    def described(self, setup: dict[str, Any], cases: Sized) -> dict[str, Any]:
        """`setup`, with notes on the sizes so far. Raises if there is no case to time."""
        notes = []
        for cause, sizes in self._left_out.items():
            span = f"{min(sizes)} to {max(sizes)}" if len(sizes) > 1 else min(sizes)
            notes.append(f"Left out {span} B: {cause}.")
        if len(cases) == 0:
            raise Refused(f"densecoll: there is nothing to time. {' '.join(notes)}")
        if self._rounded:
            notes.append("Sizes are rounded down to fit a shape. Each row has the size it timed.")
        chosen = {"channels": "up to 64"} if self._plan.channels == [None] else {}
        return setup | chosen | {"notes": [*setup.get("notes", []), *notes]}
