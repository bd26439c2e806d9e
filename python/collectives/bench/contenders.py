"""The ways to run a collective that the benchmark compares."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

import collectives
from collectives.bench.measure import Run

_TORCH_OPS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX", "avg": "AVG"}
_MPI_OPS = {"sum": "SUM", "prod": "PROD", "min": "MIN", "max": "MAX"}
WITH_DIRECT_FORM = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")


@dataclass(frozen=True)
class Call:
    collective: str
    op: str | None
    output: torch.Tensor
    input: torch.Tensor  # The output itself, for all_reduce, reduce and broadcast.
    lists: bool  # Whether torch is given the larger tensor as a list of its parts.
    root: int


def _neighbours() -> tuple[int, int]:
    rank, size = dist.get_rank(), dist.get_world_size()
    return (rank - 1) % size, (rank + 1) % size


def through_torch(call: Call, group: dist.ProcessGroup | None) -> Run:
    if call.collective == "barrier":
        return functools.partial(dist.barrier, group)
    if call.collective == "broadcast":
        return functools.partial(dist.broadcast, call.output, call.root, group=group)
    size = dist.get_world_size()
    is_root = dist.get_rank() == call.root
    if call.collective == "gather":
        gathered = list(call.output.chunk(size)) if is_root else None
        return functools.partial(dist.gather, call.input, gathered, call.root, group)
    if call.collective == "scatter":
        scattered = list(call.input.chunk(size)) if is_root else None
        return functools.partial(dist.scatter, call.output, scattered, call.root, group)
    if call.collective == "sendrecv":
        left, right = _neighbours()
        batch = [
            dist.P2POp(dist.irecv, call.output, left, group),
            dist.P2POp(dist.isend, call.input, right, group),
        ]
        return lambda: [work.wait() for work in dist.batch_isend_irecv(batch)]
    if call.collective == "all_to_all" and call.lists:
        outputs, inputs = (list(tensor.chunk(size)) for tensor in (call.output, call.input))
        return functools.partial(dist.all_to_all, outputs, inputs, group)
    if call.collective == "all_to_all":
        return functools.partial(dist.all_to_all_single, call.output, call.input, group=group)
    if call.collective == "all_gather" and call.lists:
        return functools.partial(dist.all_gather, list(call.output.chunk(size)), call.input, group)
    # torch 2.13 renamed the flat forms, and the old names warn.
    if call.collective == "all_gather":
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return functools.partial(gather, call.output, call.input, group=group)
    op = getattr(dist.ReduceOp, _TORCH_OPS[str(call.op)])
    if call.collective == "all_reduce":
        return functools.partial(dist.all_reduce, call.output, op, group=group)
    if call.collective == "reduce":
        return functools.partial(dist.reduce, call.output, call.root, op, group)
    if call.lists:
        parts = list(call.input.chunk(size))
        return functools.partial(dist.reduce_scatter, call.output, parts, op, group)
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return functools.partial(scatter, call.output, call.input, op, group=group)


def directly(call: Call, group: dist.ProcessGroup) -> Run:
    """The function of that name in `collectives`, along dimension 0."""
    dims = {"all_reduce": (), "all_to_all": (0, 0)}.get(call.collective, (0,))
    op = {"op": getattr(dist.ReduceOp, _TORCH_OPS[call.op])} if call.op else {}
    function = getattr(collectives, call.collective)
    return functools.partial(function, call.input, *dims, **op, group=group, out=call.output)


def by_hand(call: Call, wire: torch.dtype, bind: Callable[[Call], Run]) -> Run:
    """What a careful user writes around a library that needs contiguous tensors of type `wire`.

    Buffers are allocated once, and a tensor that needs none is not copied.
    """

    def staged(tensor: torch.Tensor) -> torch.Tensor:
        ready = tensor.is_contiguous() and tensor.dtype == wire
        return tensor if ready else tensor.new_empty(tensor.shape, dtype=wire)

    source = staged(call.input)
    result = source if call.output is call.input else staged(call.output)
    divides = call.op == "avg" and not (source.is_cuda and wire.is_floating_point)
    steps = [bind(replace(call, op="sum" if divides else call.op, output=result, input=source))]
    is_root = dist.get_rank() == call.root
    receivers = {"broadcast": not is_root, "reduce": is_root, "gather": is_root}
    has_result = receivers.get(call.collective, True)
    if divides and has_result:
        rounding = None if wire.is_floating_point else "trunc"
        steps.append(functools.partial(result.div_, dist.get_world_size(), rounding_mode=rounding))
    if source is not call.input and (call.collective not in ("broadcast", "scatter") or is_root):
        steps.insert(0, functools.partial(source.copy_, call.input))
    if result is not call.output and has_result:
        steps.append(functools.partial(call.output.copy_, result))
    return steps[0] if len(steps) == 1 else lambda: [step() for step in steps]


def through_stock_backend(call: Call, group: dist.ProcessGroup) -> Run:
    return by_hand(call, call.input.dtype, lambda staged: through_torch(staged, group))


def through_mpi4py(call: Call) -> Run:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if call.collective == "barrier":
        return world.Barrier

    def bind(staged: Call) -> Run:
        flats = [tensor.view(-1) for tensor in (staged.input, staged.output)]
        source, result = (t.numpy() if staged.op else t.view(torch.uint8).numpy() for t in flats)
        if staged.collective == "broadcast":
            return functools.partial(world.Bcast, result, call.root)
        is_root = world.rank == call.root
        if staged.collective == "gather":
            return functools.partial(world.Gather, source, result if is_root else None, call.root)
        if staged.collective == "scatter":
            return functools.partial(world.Scatter, source if is_root else None, result, call.root)
        if staged.collective == "all_gather":
            return functools.partial(world.Allgather, source, result)
        if staged.collective == "all_to_all":
            return functools.partial(world.Alltoall, source, result)
        if staged.collective == "sendrecv":
            left, right = _neighbours()
            return functools.partial(world.Sendrecv, source, right, 0, result, left)
        op = getattr(MPI, _MPI_OPS[str(staged.op)])
        if staged.collective == "all_reduce":
            return functools.partial(world.Allreduce, MPI.IN_PLACE, result, op)
        if staged.collective == "reduce":
            sent = MPI.IN_PLACE if is_root else source
            return functools.partial(world.Reduce, sent, result if is_root else None, op, call.root)
        return functools.partial(world.Reduce_scatter_block, source, result, op)

    # MPI has no dependable arithmetic on half types.
    widens = call.op and call.input.dtype in (torch.float16, torch.bfloat16)
    return by_hand(call, torch.float32 if widens else call.input.dtype, bind)
