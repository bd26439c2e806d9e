"""The private parts of torch that redistribution and enable() rest on.

A DTensor's `_local_tensor` and `_spec` are read where they are needed.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, _api, _dispatch, _redistribute
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.nn.attention import SDPBackend
from torch.utils import checkpoint
from torch.utils._python_dispatch import _disable_current_modes as untraced

__all__ = ["DTensorSpec", "DisableTorchFunctionSubclass", "TensorMeta", "is_fake", "untraced"]


# Every shard that DTensor moves goes through this function, which three modules have imported.
MOVES_SHARDS = [
    (module, "redistribute_local_tensor") for module in (_api, _dispatch, _redistribute)
]
# The second argument of each is the function that a checkpoint will run again.
STARTS_A_CHECKPOINT = [
    (checkpoint._CheckpointFrame, "__init__"),
    (checkpoint.CheckpointFunction, "forward"),
]


def is_plain(local: Tensor) -> bool:
    """Whether a shard is a strided tensor of no subclass, or a compiler's stand-in for one."""
    if isinstance(local, AsyncCollectiveTensor):
        local = local.elem
    kinds = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
    return type(local) in kinds and local.layout == torch.strided


def attention_kernels(device: torch.device) -> list[str]:
    """The names of the GPU's kernels, in the order in which torch tries them."""
    _choose_a_kernel(device)
    return [SDPBackend(number).name.lower() for number in torch._C._get_sdp_priority_order()]


@functools.cache
def _choose_a_kernel(device: torch.device) -> None:
    """torch puts cuDNN first, on the GPUs where it does, only as it makes its first choice."""
    with untraced(), contextlib.suppress(RuntimeError):  # sdpa_kernel may allow none.
        x = torch.empty(1, 1, 64, 64, dtype=torch.half, device=device)
        torch._fused_sdp_choice(x, x, x)


def in_context_parallel() -> bool:
    handlers = DTensor._op_dispatcher._custom_op_handlers
    return torch.ops.aten._scaled_dot_product_flash_attention.default in handlers


def _from_edges(func: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
    """redispatch() for torch 2.11, where autograd's entry points pass over gradient edges."""
    if func is Tensor.backward:
        return torch.autograd.backward(args[0], kwargs.pop("gradient"), **kwargs)
    if func not in (torch.autograd.backward, torch.autograd.grad) or kwargs.get(
        "materialize_grads"
    ):
        with DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def edges(tensors: Sequence[Any]) -> list[Any]:
        edge = torch.autograd.graph.get_gradient_edge
        return [edge(x) if isinstance(x, Tensor) else x for x in tensors]

    name = "grad_outputs" if func is torch.autograd.grad else "grad_tensors"
    given = kwargs[name] if isinstance(kwargs[name], Sequence) else [kwargs[name]] * len(args[0])
    kwargs[name] = [
        torch.ones_like(x)
        if gradient is None and isinstance(x, DTensor) and x.numel() == 1
        else gradient
        for x, gradient in zip(args[0], given, strict=True)
    ]
    if inputs := kwargs.get("inputs"):
        for x in inputs:
            if isinstance(x, Tensor):
                x.retain_grad()
        kwargs["inputs"] = edges(inputs)
    return func(*map(edges, args), **kwargs)


# This runs a Python function of torch's past its check for `__torch_function__`, which stays on.
redispatch = getattr(torch.overrides, "redispatch_function", _from_edges)
