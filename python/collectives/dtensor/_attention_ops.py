"""Attention in tiles, as operators that autograd and the compiler do not look into.

`densecoll::ring_attention` passes the keys and values round a ring, and computes on each block
while the next one travels. `tiled_attention` is the same on one rank, and does not communicate.
Each keeps only its operands, its result and two numbers a row for backward.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from collectives._api._ops import define_ordered
from collectives.dtensor import _tiles
from collectives.dtensor._attention_kernels import KERNELS, Softmax, wide
from collectives.dtensor._dropout import Dropout
from collectives.dtensor._ring import Block, Ring, empty_as, joined


class Call(NamedTuple):
    """The operators' arguments. `rows` and `keys` are lengths over all the ranks of `groups`.

    The caller chooses the kernel, since backward must draw the same dropout under any sdpa_kernel.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    seed: Tensor | None
    batch: Sequence[int]
    rows: int
    keys: int
    diagonal: int | None
    scale: float | None
    dropout: float
    kernel: str
    groups: Sequence[str]


_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, SymInt[] batch, "
    "SymInt rows, SymInt keys, SymInt? diagonal, float? scale, float dropout, str kernel, "
    "str[] groups"
)
_TENSORS = 5


@contextlib.contextmanager
def _running(call: Call, of_mask: bool = False) -> Iterator[tuple[Ring, _tiles.Tiling]]:
    device = call.query.device
    scale = max(call.query.size(3), 1) ** -0.5 if call.scale is None else call.scale
    kernel = KERNELS[call.kernel](scale, call.dropout)
    # A mask's gradient comes as large as the scores. With dropout, both passes need the same tiles.
    builds_scores = call.kernel == "unfused" or of_mask or (call.mask is not None and call.dropout)
    tiling = _tiles.Tiling(kernel, bool(builds_scores), call.diagonal, call.mask, call.batch)
    with (
        torch.autocast(device.type, enabled=False),
        Dropout(call.dropout, call.seed).drawing(device),
    ):
        yield Ring(call.groups, zigzag=call.diagonal is not None), tiling


def _zeros_as(x: Tensor, shape: Sequence[int]) -> Tensor:
    return empty_as(x, shape, wide(x.dtype)).zero_()


def _pairs(rows: Sequence[range], block: Block) -> Iterator[tuple[int, tuple[int, range]]]:
    """The index of each piece of rows, with the index and positions of each piece of keys."""
    return itertools.product(range(len(rows)), enumerate(block.positions()))


def _forward(call: Call) -> tuple[Tensor, Tensor]:
    """The result, and the softmax's shift and total for the rows of this rank's pieces."""
    with _running(call) as (ring, tiling):
        rows = ring.pieces(call.rows, ring.place)
        queries = ring.to_pieces([call.query], call.rows)
        sums = [
            _tiles.started(_zeros_as(call.query, [*query.shape[:-1], call.value.size(3)]))
            for (query,) in queries
        ]
        pieces = ring.to_pieces([call.key, call.value], call.keys)
        for lap in range(ring.laps):
            block = Block.first(ring, call.keys, lap, pieces)
            for axis in ring.steps():
                block.send_on(axis)
                for i, (j, keys) in _pairs(rows, block):
                    tiling.forward(rows[i], keys, queries[i] + block.pieces[j], sums[i])
                block.wait()
        del block, pieces, queries
        for running in sums:
            _tiles.finish(running)
        (result,) = ring.to_shards([[each.weighted] for each in sums], call.rows, [call.query])
        return result, torch.cat([torch.cat([each.shift, each.total], 3) for each in sums], 2)


def _backward(
    call: Call, of_mask: bool, gradient: Tensor, result: Tensor, denominators: Tensor
) -> list[Tensor]:
    masks = [call.mask] if of_mask and call.mask is not None else []
    with _running(call, of_mask) as (ring, tiling):
        rows = ring.pieces(call.rows, ring.place)
        queries, results, gradients = zip(
            *ring.to_pieces([call.query, result, gradient], call.rows), strict=True
        )
        parts = denominators.split_with_sizes([len(piece) for piece in rows], 2)
        softmaxes = [Softmax(x, *part.split(1, 3)) for x, part in zip(results, parts, strict=True)]
        of_queries = [_zeros_as(call.query, query.shape) for query in queries]
        of_masks = [_zeros_as(mask, mask.shape) for mask in masks]

        def gradients_of(block: Block) -> Block:
            found = [[_zeros_as(x, x.shape) for x in piece] for piece in block.pieces]
            for i, (j, keys) in _pairs(rows, block):
                operands = [queries[i], *block.pieces[j]]
                totals = [of_queries[i], *found[j], *of_masks]
                tiling.backward(rows[i], keys, operands, softmaxes[i], gradients[i], totals)
            return dataclasses.replace(block, pieces=found)

        pieces = ring.to_pieces([call.key, call.value], call.keys)
        laps = [
            _lap_of_gradients(Block.first(ring, call.keys, lap, pieces), gradients_of)
            for lap in range(ring.laps)
        ]
        pieces = [
            [
                joined([lap[j][k] for lap in laps], like)
                for k, like in enumerate([call.key, call.value])
            ]
            for j in range(len(pieces))
        ]
        del laps
        return [
            *ring.to_shards([[x] for x in of_queries], call.rows, [call.query]),
            *ring.to_shards(pieces, call.keys, [call.key, call.value]),
            *(total.to(mask.dtype) for total, mask in zip(of_masks, masks, strict=True)),
        ]


def _lap_of_gradients(block: Block, gradients_of: Callable[[Block], Block]) -> list[list[Tensor]]:
    """The sum over all ranks for `block`. It follows the block one step behind, in float32."""
    behind = None
    for axis in block.ring.steps():
        block.send_on(axis)
        behind = _accumulated(gradients_of(block), behind)
        block.wait()
        behind.send_on(axis)
    assert behind is not None
    # The sums are complete, so the last hop can carry them rounded.
    dtype = block.pieces[0][0].dtype
    behind.pieces = [[x.to(dtype) for x in piece] for piece in behind.pieces]
    behind.return_to_origin()
    return behind.pieces


def _accumulated(own: Block, earlier: Block | None) -> Block:
    if earlier is not None:
        earlier.wait()
        pairs = zip(itertools.chain(*own.pieces), itertools.chain(*earlier.pieces), strict=True)
        for total, addend in pairs:
            total += addend
    return own


def _traced_forward(call: Call) -> tuple[Tensor, Tensor]:
    query = call.query
    ring = Ring(call.groups, zigzag=call.diagonal is not None)
    rows = sum(map(len, ring.pieces(call.rows, ring.place))) if ring.zigzag else query.size(2)
    result = empty_as(query, [*query.shape[:-1], call.value.size(3)], query.dtype)
    return result, query.new_empty(*query.shape[:2], rows, 2, dtype=wide(query.dtype))


def _traced_backward(call: Call, of_mask: bool) -> list[Tensor]:
    return [empty_as(x, x.shape, x.dtype) for x in call[: 3 + of_mask] if isinstance(x, Tensor)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.rest = inputs[_TENSORS:]


def _refuse(ctx: Any, *gradients: Tensor) -> None:
    raise RuntimeError("densecoll: attention on DTensors has no second derivative.")


_library = torch.library.Library("densecoll", "FRAGMENT")


def _define_local(
    schema: str, run: Callable[..., Any], traced: Callable[..., Any], tags: tuple[Any, ...]
) -> None:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"densecoll::{name}", traced, lib=_library)


def _define_pair(name: str, define: Callable[..., None]) -> None:
    def gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        operator = getattr(torch.ops.densecoll, f"{name}_backward")
        found = operator(ctx.needs_input_grad[3], gradient, *ctx.saved_tensors, *ctx.rest)
        return *found, *[None] * (len(Call._fields) - len(found))

    tags = (torch.Tag.needs_exact_strides,)
    define(
        f"{name}({_CALL}) -> (Tensor, Tensor)",
        lambda *args: _forward(Call(*args)),
        lambda *args: _traced_forward(Call(*args)),
        tags,
    )
    before = "bool of_mask, Tensor gradient, Tensor result, Tensor denominators"
    define(
        f"{name}_backward({before}, {_CALL}) -> Tensor[]",
        lambda *args: _backward(Call(*args[4:]), *args[:4]),
        lambda *args: _traced_backward(Call(*args[4:]), args[0]),
        tags,
    )
    register = functools.partial(torch.library.register_autograd, lib=_library)
    register(f"densecoll::{name}", gradients, setup_context=_save)
    register(f"densecoll::{name}_backward", _refuse)


_define_pair("tiled_attention", _define_local)
_define_pair("ring_attention", define_ordered)
