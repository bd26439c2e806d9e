"""`densecoll bench --dim`: collectives along a dimension, beside torch's functional ones."""

import functools
import itertools
from typing import Any

import torch
import torch.distributed as dist

import collectives
from collectives.bench import beside_torch, sweep
from collectives.bench.arguments import Plan
from collectives.bench.beside_torch import Bind, Case, Run
from collectives.bench.report import Column
from collectives.bench.tensors import Shape

_COLUMNS = [Column("shape", "input", "(NxCxHxW)", 15), Column("dim", "dim", "", 3)]
_NOTE = (
    "The peak includes the result. reduce_scatter sums, and all_to_all splits along dim and "
    "concatenates along 0."
)


def _ours(collective: str, dim: int, x: torch.Tensor, group: Any) -> Run:
    dims = (dim, 0) if collective == "all_to_all" else (dim,)
    return functools.partial(getattr(collectives, collective), x, *dims, group=group)


def _functional(collective: str, dim: int, x: torch.Tensor, group: Any) -> Run:
    from torch.distributed import _functional_collectives as module

    def call(name: str, *arguments: Any) -> Any:
        # torch 2.13 renamed them, and the old names warn.
        function = getattr(module, f"{name}_single", None) or getattr(module, f"{name}_tensor")
        result = function(*arguments, group)
        return result.wait() if hasattr(result, "wait") else result

    dim %= x.dim()
    if collective == "all_gather":
        return lambda: call(collective, x.contiguous(), dim)
    if collective == "reduce_scatter":
        # Along another dimension it makes a copy itself, which older versions may then refuse.
        takes_any = dim > 0 and hasattr(module, "reduce_scatter_single")
        return lambda: call(collective, x if takes_any else x.contiguous(), "sum", dim)
    return lambda: call(collective, torch.cat(x.chunk(group.size(), dim)).contiguous(), None, None)


def _case(collective: str, dtype: torch.dtype, layout: str, part: Shape, dim: int) -> Case:
    contenders: dict[str, Bind] = {
        "densecoll": functools.partial(_ours, collective, dim),
        "functional": functools.partial(_functional, collective, dim),
    }
    split_dim = None if collective == "all_gather" else dim
    return Case(collective, dtype, layout, part, split_dim, {"dim": dim}, contenders)


def run(plan: Plan, device: torch.device, setup: dict[str, Any]) -> int:
    """Runs this rank's part of the benchmark, and returns the exit status."""
    shapes = sweep.Sweep(plan, device)
    choices = itertools.product(plan.targets, plan.dtypes, plan.channels, plan.layouts)
    cases = [
        _case(collective, dtype, layout, part, dim)
        for collective, dtype, channels, layout in choices
        for part in shapes.of(
            dtype,
            channels,
            layout,
            dist.get_world_size(),
            plan.sizes_of_parts and collective != "reduce_scatter",
        )
        for dim in plan.dims
    ]
    return beside_torch.run(plan, device, shapes.described(setup, cases), cases, _COLUMNS, _NOTE)
