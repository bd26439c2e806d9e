"""Checks attention's arguments, by their global shapes wherever that is enough.

A rank with an empty shard never calls torch's attention, and must still raise with the others.
"""

import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from collectives.dtensor import _shards
from collectives.dtensor._attention_work import Work
from collectives.dtensor._checks import checked
from collectives.dtensor._private import is_fake


def operand(x: object, name: str, query: DTensor) -> DTensor:
    """`x`, cast as torch's attention would cast it. Done first, that also halves what travels."""
    x = checked(x, name)
    if x.device_mesh != query.device_mesh:
        raise ValueError(
            f"densecoll: {name} is on {x.device_mesh}, but query is on {query.device_mesh}."
        )
    kind = x.device.type
    if not torch.is_autocast_enabled(kind) or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    return x.to(torch.get_autocast_dtype(kind))  # type: ignore[return-value]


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
            batch = batch if leading == [*batch] else torch.broadcast_shapes(batch, leading)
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


def masking(
    attn_mask: Tensor | tuple[int, int, int] | None,
    is_causal: bool,
    query: DTensor,
    scores: list[int],
) -> tuple[DTensor | None, int | None]:
    """The mask, and the diagonal: the last key that the first row of the query may see."""
    if attn_mask is None:
        return None, 0 if is_causal else None
    if isinstance(attn_mask, tuple) and len(attn_mask) == 3:
        *lengths, diagonal = attn_mask
        if lengths != scores[-2:]:
            raise ValueError(
                f"densecoll: attn_mask is for the lengths {lengths}, but query and key have "
                f"{scores[-2:]}."
            )
        return None, min(diagonal, 0) if is_causal else diagonal
    if isinstance(attn_mask, Tensor) and not isinstance(attn_mask, DTensor):
        attn_mask = DTensor.from_local(attn_mask, query.device_mesh)
    mask = operand(attn_mask, "attn_mask", query)
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise ValueError(
            f"densecoll: attn_mask is {mask.dtype}, but must be bool, float32 or as query is."
        )
    if not _broadcasts(mask.shape, scores):
        raise ValueError(
            f"densecoll: attn_mask has shape {list(mask.shape)}, which does not broadcast to "
            f"{scores}."
        )
    return _shards.settled(mask), 0 if is_causal else None


def whole_documents(documents: object, scores: list[int]) -> Tensor:
    """A plain tensor, with the dims of a mask of keys."""
    if not isinstance(documents, Tensor) or documents.is_floating_point():
        found = getattr(documents, "dtype", type(documents).__name__)
        raise TypeError(f"densecoll: documents must be a tensor of integers, not {found}.")
    shape, (*batch, _, rows, keys) = list(documents.shape), [1, *scores]
    if shape[-1:] != [rows] or rows != keys or not _broadcasts(shape[:-1], batch[1:] or [1]):
        raise ValueError(
            f"densecoll: documents has shape {shape}, but must have one number for each of the "
            f"{rows} positions of query and the {keys} of key, for a batch of {batch[1:]}."
        )
    whole = documents.full_tensor() if isinstance(documents, DTensor) else documents
    return whole[..., None, None, :]


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)


def check_sizes(named: dict[str, DTensor | None], work: Work) -> None:
    """Raises unless the shards are cut as Shard cuts them, also on the ranks that rely on that.

    A compiled graph checks only this rank's own, as it is traced.
    """
    operands, mesh = {name: x for name, x in named.items() if x is not None}, work.mesh
    faults = [
        f"{name} has a shard of shape {list(x._local_tensor.shape)}, but its placements need {want}"
        for name, x in operands.items()
        if (want := _shards.shape_if_wrong(x))
    ]
    # Beneath allow_in_graph, torch 2.11's is_compiling() is false.
    traced = is_fake(operands["query"]._local_tensor)
    axes = [
        axis
        for axis in range(0 if traced else mesh.ndim)
        if mesh.size(axis) > 1 and any(work.needs_peers_sizes(x, axis) for x in operands.values())
    ]
    advice = "Shards must have the sizes of torch.chunk."
    on_a_peer = f"densecoll: a peer's shard does not fit its placements. {advice}"
    if axes:
        fits = torch.full((), not faults, dtype=torch.uint8, device=operands["query"].device)
        for axis in axes:
            dist.all_reduce(fits, dist.ReduceOp.MIN, mesh.get_group(axis))
        if not faults and not fits.is_cpu:
            torch._assert_async(fits, on_a_peer)  # The host must not wait for the GPU.
        elif not faults and not fits:
            raise ValueError(on_a_peer)
    if faults:
        raise ValueError(f"densecoll: {faults[0]}. {advice}")
