"""Context parallelism for the causal language models of Hugging Face transformers.

The model computes on plain tensors. A hook cuts the batch down to this rank's positions, and adds a
keyword that transformers passes on to attention, also when it recomputes a layer.
"""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from collectives._api._functional import all_gather, all_reduce
from collectives.dtensor._attention import Strategy, check_strategy, scaled_dot_product_attention

_NAME = "densecoll"
_IGNORED = -100
_BY_POSITION = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids", "shift_labels")


def shard_sequence(model: Any, mesh: DeviceMesh, *, strategy: Strategy = "ring") -> None:
    """Makes a causal model of transformers divide each sequence among the ranks of a 1-D mesh.

    These ranks all pass the same batch, and get its loss and their own part of the logits. Their
    gradients are right once they are averaged, as FSDP2 and DDP do.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    check_strategy(strategy)
    if mesh.ndim != 1:
        raise ValueError(f"densecoll: mesh has {mesh.ndim} dimensions. Pass the sequence's alone.")
    if obstacle := _obstacle(model):
        raise ValueError(f"densecoll: cannot shard {type(model).__name__}, which {obstacle}.")
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _window)
    model.set_attn_implementation(_NAME)
    if model.config._attn_implementation != _NAME:
        raise ValueError(f"densecoll: transformers cannot set {type(model).__name__}'s attention.")
    model.register_forward_pre_hook(functools.partial(_cut, mesh, strategy), with_kwargs=True)
    model.register_forward_hook(functools.partial(_average_loss, mesh))


def _obstacle(model: Any) -> str | None:
    if not hasattr(model, "is_backend_compatible") or not model.is_backend_compatible():
        return "is not a model of transformers that uses its attention interface"
    if model.config._attn_implementation == _NAME:
        return "is sharded already, or shares its config with a model that is"
    if not model.can_generate() or model.config.is_encoder_decoder:
        return "is not a causal language model"
    layers = getattr(model.config.get_text_config(), "layer_types", None) or []
    if any(kind.split("_")[0] not in ("full", "sliding") for kind in layers) or any(
        isinstance(module, nn.Conv1d) for module in model.modules()
    ):
        return "mixes positions by other means than full or sliding attention"
    ropes = str([getattr(module, "rope_type", "") for module in model.modules()])
    if "dynamic" in ropes or "longrope" in ropes:
        return "scales its rotary embedding by the last position that it sees"
    return None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _cut(
    mesh: DeviceMesh, strategy: Strategy, model: nn.Module, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    named = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    batch = {name: value for name, value in named.items() if value is not None}
    tokens = batch.get("input_ids", batch.get("inputs_embeds"))
    mask = batch.pop("attention_mask", None)
    if tokens is None or (mask is not None and mask.shape != tokens.shape[:2]):
        raise ValueError("densecoll: pass input_ids, with an attention_mask of its shape or none.")
    if batch.keys() & {"cache", "past_key_values"} or batch.get("logits_to_keep", 0) != 0:
        raise ValueError("densecoll: a sharded sequence takes neither a cache nor logits_to_keep.")
    length, ranks = tokens.size(1), mesh.size()
    share = -(-length // ranks)
    _check_same(mesh, batch.get("input_ids", tokens.new_zeros(tokens.shape[:2])))

    def padded(x: Tensor, value: int = 0) -> Tensor:
        """Models cannot take an empty shard. No earlier position sees those that are added."""
        return F.pad(x, (0, 0) * (x.dim() - 2) + (0, share * ranks - length), value=value)

    options: dict[str, Any] = {"is_causal": True, "enable_gqa": True, "strategy": strategy}
    if mask is not None and not mask.all():
        options["attn_mask"] = padded(mask)[:, None, None].bool()
    elif mask is None and "position_ids" in batch:
        positions = batch["position_ids"].cpu()  # As in transformers, a jump starts a document.
        if (jumps := positions.diff(prepend=positions[:, :1] - 1) != 1).any():
            options["documents"] = padded(jumps).cumsum(1)
    batch.setdefault("position_ids", torch.arange(length, device=tokens.device)[None])
    if (labels := batch.get("labels")) is not None:
        following = batch.setdefault("shift_labels", F.pad(labels[:, 1:], (0, 1), value=_IGNORED))
        count = batch.get("num_items_in_batch", (following != _IGNORED).sum())
        # The ranks' losses are averaged. A model that ignored shift_labels would fail on no labels.
        batch |= {"num_items_in_batch": count / ranks, "labels": labels[:, :0]}
    for name in batch.keys() & _BY_POSITION:
        whole = padded(batch[name], _IGNORED if name == "shift_labels" else 0)
        batch[name] = whole.narrow(1, share * mesh.get_local_rank(), share).contiguous()
    return (), batch | {"use_cache": False, "return_dict": True, _NAME: (mesh, length, options)}


def _check_same(mesh: DeviceMesh, tokens: Tensor) -> None:
    weights = torch.arange(1, tokens.numel() + 1, device=tokens.device)
    checksum = ((tokens.flatten().long() + 1) * weights).sum(0, keepdim=True)
    if len(set(all_gather(checksum, group=mesh.get_group()).tolist())) > 1:
        raise ValueError("densecoll: the ranks that share a sequence must pass the same batch.")


def _average_loss(mesh: DeviceMesh, model: nn.Module, args: Any, output: Any) -> None:
    if output.loss is not None:
        output.loss = all_reduce(output.loss, op=ReduceOp.AVG, group=mesh.get_group())


def _window(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> int | None:
    """Stands in for the mask. A layer gets the width of its sliding window, if it has one."""
    if use_vmap:
        raise ValueError("densecoll: this model adds a mask of its own to the causal one.")
    return local_size


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    if _NAME not in kwargs:
        raise ValueError("densecoll: call the model that shard_sequence got, and not a part of it.")
    window, (mesh, length, options) = attention_mask, kwargs[_NAME]
    causal = kwargs.get("is_causal") is not False and getattr(module, "is_causal", True)
    found = [name for name in ("softcap", "s_aux", "position_bias") if kwargs.get(name) is not None]
    if isinstance(window, Tensor) or not causal:
        found.append("a mask that is not causal")
    elif window is not None and window < length:
        found.append(f"a sliding window of {window}, in a sequence of {length}")
    if found:
        raise ValueError(f"densecoll: cannot shard {type(module).__name__}, which has {found[0]}.")
    query, key, value = (DTensor.from_local(x, mesh, [Shard(2)]) for x in (query, key, value))
    options = options | {"dropout_p": kwargs.get("dropout", 0.0), "scale": kwargs.get("scaling")}
    result = scaled_dot_product_attention(query, key, value, **options)
    return result.to_local().transpose(1, 2).contiguous(), None
