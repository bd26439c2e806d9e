"""Attention on one rank's plain tensors, in memory that is linear in the sequence.

One call does it if torch has a fused kernel that needs no mask with rows. Otherwise, and round a
ring, an operator of _attention_ops.py does it in tiles.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from collectives._torch import tracing_a_checkpoint
from collectives.dtensor._attention_kernels import choose, with_heads
from collectives.dtensor._attention_ops import Call
from collectives.dtensor._dropout import Dropout
from collectives.dtensor._tiles import flat_mask


class Sequences(NamedTuple):
    """The names of the groups that shard query and key, and the lengths over all their ranks."""

    groups: Sequence[str]
    rows: int
    keys: int


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    shape: Sequence[int],
    diagonal: int | None,
    scale: float | None,
    dropout: Dropout,
    ring: Sequences | None = None,
) -> Tensor:
    """The result has `shape`. With a `diagonal`, row i sees the keys up to i + diagonal.

    Round a `ring`, those are positions in the whole sequences.
    """
    groups, rows, keys = ring or Sequences([], shape[-2], key.size(-2))
    if 0 in (*shape[:-2], shape[-1], rows, keys):
        # Backward must reach every operand here too, since its collectives need all ranks. And
        # square saves a tensor, so that an activation checkpoint repeats the gathers here too.
        operands = [x for x in (query, key, value, mask) if x is not None and x.requires_grad]
        zeros = [x[..., :0].square().sum().to(query.dtype) for x in operands]
        return sum(zeros, query.new_zeros(shape))

    *batch, heads, _, _ = [1] * (4 - len(shape)) + list(shape)
    if diagonal is not None and not groups and 0 < diagonal + rows < keys:
        keys = diagonal + rows
        key, value = key[..., :keys, :], value[..., :keys, :]
    if diagonal is not None and diagonal >= keys - 1:
        diagonal = None
    query, key, value = (_for_kernels(x, batch) for x in (query, key, value))
    query = query.expand(-1, heads, -1, -1)
    if key.size(1) != value.size(1):
        key, value = with_heads(key, heads), with_heads(value, heads)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
    kernel = choose(query, key, value, mask, dropout.probability)
    call = Call(
        *(query, key, value, mask, dropout.seed, batch, rows, keys),
        *(diagonal, scale, dropout.probability, kernel, groups),
    )
    result: Tensor
    if groups:
        result, _ = torch.ops.densecoll.ring_attention(*call)
    elif not _takes_one_call(call):
        result, _ = torch.ops.densecoll.tiled_attention(*call)
    else:
        with dropout.drawing(query.device):
            result = _one_call(call)
    return result.reshape(shape)


def _for_kernels(x: Tensor, batch: Sequence[int]) -> Tensor:
    """Fused kernels want four dims, one batch size, and features that are adjacent."""
    if x.stride(-1) != 1:
        x = x.clone(memory_format=torch.contiguous_format)
    return x[(None,) * (4 - x.dim())].expand(*batch, -1, -1, -1).flatten(0, -4)


def _takes_one_call(call: Call) -> bool:
    traced = type(call.query) is not Tensor
    # A graph cannot seed a generator. And torch's kernels count as random even without dropout.
    if call.kernel == "unfused" or (traced and (call.dropout or tracing_a_checkpoint())):
        return False
    if call.mask is not None:
        # torch would convert a mask with rows, and give any mask a gradient as large as the scores.
        return call.mask.size(-2) == 1 and not call.mask.requires_grad
    if call.diagonal is None or (call.diagonal == 0 and call.rows == call.keys):
        return True
    lower_right = call.diagonal > 0 and call.diagonal + call.rows == call.keys
    return lower_right and call.query.is_cuda and not traced


def _one_call(call: Call) -> Tensor:
    query, key, value, mask = call.query, call.key, call.value, call.mask
    if call.kernel == "efficient":  # That kernel takes no groups of heads.
        key, value = with_heads(key, query.size(1)), with_heads(value, query.size(1))
    if mask is not None:
        mask = flat_mask(mask, call.batch).contiguous()
    elif call.diagonal:
        mask = _lower_right(call.rows, call.keys)
    causal, grouped = bool(call.diagonal == 0), bool(key.size(1) != query.size(1))
    with torch.autocast(query.device.type, enabled=False):
        return F.scaled_dot_product_attention(
            query, key, value, mask, call.dropout, causal, scale=call.scale, enable_gqa=grouped
        )


def _lower_right(rows: int, keys: int) -> Tensor:
    """A causal mask that the GPU's fused kernels apply without building it."""
    from torch.nn.attention.bias import causal_lower_right  # Late: imports torch's compiler.

    # The constructor reserves host memory in proportion to the product of its arguments.
    bias = causal_lower_right(1, 1)
    bias.seq_len_q, bias.seq_len_kv = rows, keys
    return bias
