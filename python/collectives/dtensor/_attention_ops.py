"""Attention on one rank's plain tensors, in memory that is linear in the sequence.

Every strategy ends here. The operator `densecoll::attention` adds up tiles, while the keys go round
a ring if there is one. Autograd and the compiler do not look into it, and it keeps only its
operands, its result and two numbers a row for backward.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from collectives._api._ops import define_ordered
from collectives._torch import tracing_a_checkpoint
from collectives.dtensor import _attention_kernels as kernels
from collectives.dtensor._attention_kernels import Softmax, wide, with_heads
from collectives.dtensor._dropout import drawing
from collectives.dtensor._ring import Piece, Ring, Visit, empty_as
from collectives.dtensor._tiles import Call, Tile, Tiling, is_padding, lengths_of, part_of


def attend(call: Call, shape: Sequence[int]) -> Tensor:
    """The result has `shape`. The call's tensors may have any dims that broadcast to it."""
    *batch, heads, _, _ = [1] * (4 - len(shape)) + list(shape)
    query, key, value = (_for_kernels(x, batch) for x in (call.query, call.key, call.value))
    mask, documents = (x if x is None else _flat(x, batch) for x in (call.mask, call.documents))
    query = query.expand(-1, heads, -1, -1)
    if key.size(1) != value.size(1):
        key, value = with_heads(key, heads), with_heads(value, heads)
    varying = documents is not None or is_padding(mask)
    names = kernels.choose([query, key, value], mask, call.dropout, varying)
    call = Call(query, key, value, mask, documents, *call[5:])._replace(kernels=names)
    kernel = names[mask is not None]
    if kernel == kernels.UNFUSED or not _needs_no_sums(call):
        result: Tensor = torch.ops.densecoll.attention(*call)[0]
        return result.reshape(shape)
    if kernel == kernels.EFFICIENT:  # That kernel takes no groups of heads.
        key, value = with_heads(key, heads), with_heads(value, heads)
    rest = None if mask is None else mask.contiguous(), call.dropout, call.diagonal is not None
    options: dict[str, Any] = {"scale": call.scale, "enable_gqa": bool(key.size(1) != heads)}
    with torch.autocast(query.device.type, enabled=False), drawing(call.seed, query):
        if documents is None:
            return F.scaled_dot_product_attention(query, key, value, *rest, **options).reshape(
                shape
            )
        parts = zip(*(x.split(lengths_of(documents), 2) for x in (query, key, value)), strict=True)
        found = [F.scaled_dot_product_attention(q, k, v, *rest, **options) for q, k, v in parts]
        return torch.cat(found, 2).reshape(shape)


def _flat(x: Tensor, batch: Sequence[int]) -> Tensor:
    """With one batch dim, which stays 1 if `x` is the same for the whole batch."""
    x = x[(None,) * (4 - x.dim())]
    return (x if math.prod(x.shape[:-3]) == 1 else x.expand(*batch, -1, -1, -1)).flatten(0, -4)


def _for_kernels(x: Tensor, batch: Sequence[int]) -> Tensor:
    """Fused kernels want one batch size, and features that are adjacent."""
    if x.stride(-1) != 1:
        x = x.clone(memory_format=torch.contiguous_format)
    return _flat(x, batch).expand(math.prod(batch), -1, -1, -1)


def _needs_no_sums(call: Call) -> bool:
    """Whether a call of torch's attention, or one for each document, does it in linear memory."""
    mask, traced = call.mask, type(call.query) is not Tensor
    # The operator saves tensors even if they are empty, so a checkpoint repeats the gathers there.
    if call.groups or not all(x.numel() for x in call[:3]):
        return False
    if call.documents is not None:  # On a GPU, torch might have cuDNN compile for each length.
        whole = mask is None and call.rows == call.keys and call.query.is_cpu and not traced
        return whole and bool(lengths_of(call.documents))
    # A graph cannot seed a generator. And torch's kernels count as random even without dropout.
    if traced and (call.dropout or tracing_a_checkpoint()):
        return False
    if mask is None:
        return call.diagonal is None or (call.diagonal == 0 and call.rows == call.keys)
    # torch would convert a mask with rows, and give any mask a gradient as large as the scores.
    learned = kernels.is_learned(mask, call.dropout)
    return call.diagonal is None and mask.size(2) == 1 and not learned


def _zeros_as(x: Tensor, features: int) -> Tensor:
    return empty_as(x, (*x.shape[:-1], features), wide(x.dtype)).zero_()


def _kernel(call: Call, tile: Tile, query: Tensor, key: Tensor, value: Tensor) -> kernels.Unfused:
    kind = kernels.Unfused if tile.kernel == kernels.UNFUSED else kernels.Fused
    return kind(tile.kernel, query, key, value, tile.mask, tile.causal, call.scale, call.dropout)


def _circulate(call: Call, reach: float, visit: Visit) -> list[Tensor]:
    ring = Ring(call.groups, call.zigzag, reach, call.keys)
    with torch.autocast(call.query.device.type, enabled=False), drawing(call.seed, call.query):
        return ring.circulate([call.key, call.value], visit)


def _forward(call: Call) -> tuple[Tensor, Tensor]:
    """The result, and the softmax's shift and total for each of its rows."""
    tiling, features = Tiling(call), call.value.size(3)
    ring = Ring(call.groups, call.zigzag, tiling.reach, call.rows)
    pieces = ring.to_pieces([call.query])
    sums = [Piece(at, [*Softmax.of_no_keys(_zeros_as(x, features))]) for at, (x,) in pieces]

    def visit(keys: Piece) -> list[Tensor]:
        for rows, running in zip(pieces, sums, strict=True):
            for tile in tiling.tiles(rows.positions, keys.positions):
                operands = rows.at(tile.rows, tile.batch) + keys.at(tile.keys, tile.batch)
                found = _kernel(call, tile, *operands).forward()
                Softmax(*running.at(tile.rows, tile.batch)).add(found)
        return []

    _circulate(call, tiling.reach, visit)
    sums = [Piece(at, Softmax(*running).finished()) for at, running in sums]
    result, denominators = ring.to_shards(sums, [call.query, _denominators(call.query)])
    return result, denominators


def _backward(
    call: Call, of_mask: bool, gradient: Tensor, result: Tensor, denominators: Tensor
) -> list[Tensor]:
    tiling = Tiling(call, of_mask)
    ring = Ring(call.groups, call.zigzag, tiling.reach, call.rows)
    pieces = ring.to_pieces([call.query, gradient, result, denominators])
    of_queries = [Piece(at, [_zeros_as(query, query.size(3))]) for at, (query, *_) in pieces]
    masks = [call.mask] if of_mask and call.mask is not None else []
    of_masks = [_zeros_as(mask, mask.size(3)) for mask in masks]

    def visit(keys: Piece) -> list[Tensor]:
        of_keys = Piece(keys.positions, [_zeros_as(x, x.size(3)) for x in keys.tensors])
        for rows, of_rows in zip(pieces, of_queries, strict=True):
            for tile in tiling.tiles(rows.positions, keys.positions):
                query, of_result, weighted, pair = rows.at(tile.rows, tile.batch)
                kernel = _kernel(call, tile, query, *keys.at(tile.keys, tile.batch))
                found = kernel.backward(Softmax(weighted, *pair.split(1, 3)), of_result, of_mask)
                totals = of_rows.at(tile.rows, tile.batch) + of_keys.at(tile.keys, tile.batch)
                for total in totals + [part_of(x, tile, rows.positions) for x in of_masks]:
                    _accumulate(total, found.pop(0))
        return of_keys.tensors

    found = _circulate(call, tiling.reach, visit)
    rounded = [total.to(mask.dtype) for total, mask in zip(of_masks, masks, strict=True)]
    return [*ring.to_shards(of_queries, [call.query]), *found, *rounded]


def _accumulate(total: Tensor, addend: Tensor) -> None:
    """Sums over each group of heads, and over the dims that a mask broadcasts."""
    if addend.shape != total.shape:
        addend = addend.unflatten(1, (total.size(1), -1)).sum(2, dtype=total.dtype)
    total += addend.sum_to_size(total.shape)


def _denominators(query: Tensor) -> Tensor:
    return empty_as(query, (*query.shape[:-1], 2), wide(query.dtype))


def _traced_forward(call: Call) -> tuple[Tensor, Tensor]:
    shape = *call.query.shape[:-1], call.value.size(3)
    return empty_as(call.query, shape), _denominators(call.query)


def _traced_backward(call: Call, of_mask: bool) -> list[Tensor]:
    return [empty_as(x, x.shape) for x in call[: 3 + of_mask] if isinstance(x, Tensor)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.rest = inputs[_TENSORS:]


def _gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    found = torch.ops.densecoll.attention_backward(
        ctx.needs_input_grad[3], gradient, *ctx.saved_tensors, *ctx.rest
    )
    return *found, *[None] * (len(Call._fields) - len(found))


def _refuse(ctx: Any, *gradients: Tensor) -> None:
    raise RuntimeError("densecoll: attention on DTensors has no second derivative.")


_TENSORS = 6
_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? documents, Tensor? seed, "
    "SymInt rows, SymInt keys, SymInt start, SymInt? diagonal, float scale, float dropout, "
    "str[] kernels, str[] groups, bool zigzag"
)
define_ordered(
    f"attention({_CALL}) -> (Tensor, Tensor)",
    lambda *args: _forward(Call(*args)),
    lambda *args: _traced_forward(Call(*args)),
    (torch.Tag.needs_exact_strides,),
)
define_ordered(
    "attention_backward(bool of_mask, Tensor gradient, Tensor result, Tensor denominators, "
    f"{_CALL}) -> Tensor[]",
    lambda *args: _backward(Call(*args[4:]), *args[:4]),
    lambda *args: _traced_backward(Call(*args[4:]), args[0]),
    (torch.Tag.needs_exact_strides,),
)
torch.library.register_autograd("densecoll::attention", _gradients, setup_context=_save)
torch.library.register_autograd("densecoll::attention_backward", _refuse)
