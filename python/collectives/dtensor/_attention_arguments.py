"""Checks attention's arguments by their global shapes.

A rank with an empty shard never calls torch's attention, and must still raise with the others.
"""

import sys

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from collectives.dtensor._checks import checked


def autocast(x: DTensor) -> DTensor:
    """As torch's attention casts its operands. Done first, it also halves what travels."""
    kind = x.device.type
    if not torch.is_autocast_enabled(kind) or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    return x.to(torch.get_autocast_dtype(kind))  # type: ignore[return-value]


def operand(x: object, name: str, query: DTensor) -> DTensor:
    x = checked(x, name)
    if x.device_mesh != query.device_mesh:
        raise ValueError(
            f"densecoll: {name} is on {x.device_mesh}, but query is on {query.device_mesh}."
        )
    return autocast(x)


def result_shape(query: DTensor, key: DTensor, value: DTensor, enable_gqa: bool) -> list[int]:
    least = 3 if enable_gqa else 2
    batch = query.shape[:-2]
    for name, x in {"query": query, "key": key, "value": value}.items():
        if x.dim() < least:
            raise ValueError(f"densecoll: {name} has {x.dim()} dimensions, but needs {least}.")
        if not x.is_floating_point() or x.dtype != query.dtype:
            raise ValueError(
                f"densecoll: {name} is {x.dtype}, but query, key and value must have one "
                "floating-point dtype."
            )
        leading = list(x.shape[:-2])
        if enable_gqa and leading[-1] != query.size(-3):
            if leading[-1] == 0 or query.size(-3) % leading[-1]:
                raise ValueError(
                    f"densecoll: {name} has {leading[-1]} heads, which do not divide the "
                    f"{query.size(-3)} of query."
                )
            leading[-1] = 1
        try:
            batch = torch.broadcast_shapes(batch, leading)
        except RuntimeError:
            raise ValueError(
                f"densecoll: {name} has shape {list(x.shape)}, whose batch and heads do not "
                f"broadcast with {list(batch)}. Fewer heads than query's need enable_gqa=True."
            ) from None
    if key.size(-1) != query.size(-1):
        raise ValueError(
            f"densecoll: key has {key.size(-1)} features, but query has {query.size(-1)}."
        )
    if value.size(-2) != key.size(-2):
        raise ValueError(
            f"densecoll: value has {value.size(-2)} positions, but key has {key.size(-2)}."
        )
    return [*batch, query.size(-2), value.size(-1)]


def causal_bias(attn_mask: object) -> tuple[int, int, int] | None:
    """For one of torch's causal biases, its two lengths and its diagonal."""
    # Whoever has a CausalBias has imported that module.
    bias = sys.modules.get("torch.nn.attention.bias")
    if bias is None or not isinstance(attn_mask, bias.CausalBias):
        return None
    rows, keys = attn_mask.seq_len_q, attn_mask.seq_len_kv
    return rows, keys, keys - rows if attn_mask.variant == bias.CausalVariant.LOWER_RIGHT else 0


class UnsupportedMask(ValueError):
    """A mask that torch's own attention may take. All ranks raise this alike."""


def masking(
    attn_mask: Tensor | tuple[int, int, int] | None,
    is_causal: bool,
    query: DTensor,
    scores: list[int],
) -> tuple[DTensor | None, int | None]:
    """The mask, or else the diagonal: the last key that the first row of the query may see."""
    if attn_mask is None:
        return None, 0 if is_causal else None
    if is_causal:
        raise UnsupportedMask("densecoll: pass attn_mask or is_causal=True, but not both.")
    if isinstance(attn_mask, tuple) and len(attn_mask) == 3:
        *lengths, diagonal = attn_mask
        if lengths != scores[-2:]:
            raise ValueError(
                f"densecoll: attn_mask is for the lengths {lengths}, but query and key have "
                f"{scores[-2:]}."
            )
        return None, diagonal
    mask = operand(attn_mask, "attn_mask", query)
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise ValueError(
            f"densecoll: attn_mask is {mask.dtype}, but must be bool, float32 or as query is."
        )
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > len(scores) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"densecoll: attn_mask has shape {list(mask.shape)}, which does not broadcast to "
            f"{scores}."
        )
    return mask, None
