"""FSDP2's float32 reduce-scatter, with the gradients sent in the half type that they have."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from collectives._api._arguments import HALF_TYPES, reduction
from collectives._api._functional import reduce_scatter
from collectives._api._info import backend_of
from collectives._torch import fsdp_copy_in, fsdp_parameters, tree_map_only

__all__ = ["enable"]


def enable(model: nn.Module) -> None:
    """Halves the bytes and the staging of the reduce-scatters of a model under fully_shard(), where
    its `param_dtype` is a half type and its `reduce_dtype` is float32. Call it on every rank, after
    the last fully_shard().
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"densecoll: model must be a module, not {type(model).__name__}.")
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not sharded:
        raise ValueError(
            "densecoll: the model has no module under FSDP2. Call fully_shard() before "
            "collectives.fsdp.enable()."
        )
    for mesh in {p.device_mesh for p in model.parameters() if isinstance(p, DTensor)}:
        for group in mesh.get_all_groups():
            backend_of(group, torch.device(mesh.device_type))
    for module in sharded:
        # torch takes no custom collective for a module whose parameters lie on several meshes.
        with contextlib.suppress(ValueError):
            module.set_custom_reduce_scatter(custom := _ReduceScatter())  # type: ignore[arg-type]
            if parameters := fsdp_parameters(module):
                custom.follow(parameters)


@dataclass
class _Staging:
    """The input of one reduce-scatter, which is allocated when it is first used."""

    count: int
    device: torch.device
    memory: Tensor | None = None
    # What the memory was widened from. That may have been on another stream than its own, so it
    # must live as long as FSDP2 keeps the input.
    narrow: Tensor | None = None

    def in_type(self, dtype: torch.dtype) -> Tensor:
        if self.memory is None:
            self.memory = torch.empty(self.count, dtype=dtype, device=self.device)
        if self.memory.dtype != dtype:
            self.narrow, self.memory = self.memory, self.memory.to(dtype)
        return self.memory


class _StagingView(Tensor):
    """What FSDP2 takes for its float32 input.

    FSDP2 allocates that before it shows the gradients, so the memory takes their type when they are
    copied in. Any other use makes it float32.
    """

    staging: _Staging
    template: Tensor  # On the meta device.

    @staticmethod
    def of(staging: _Staging, template: Tensor) -> "_StagingView":
        view = template.as_subclass(_StagingView)
        view.staging, view.template = staging, template
        return view

    def in_type(self, dtype: torch.dtype) -> Tensor:
        return self.staging.in_type(dtype).view(self.template.shape)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, dtype = kwargs or {}, torch.float32
        if (
            func is Tensor.view
            and all(isinstance(extent, int) for extent in args[1:])
            and not kwargs
        ):
            return cls.of(args[0].staging, args[0].template.view(*args[1:]))
        if func is fsdp_copy_in() and isinstance(out := kwargs.get("out"), cls):
            found = {gradient.dtype for gradient in args[0]}
            if out.staging.memory is None and len(found) == 1 and found <= set(HALF_TYPES):
                (dtype,) = found
        elif func is Tensor.copy_ and isinstance(source := args[-1], cls):
            # A group of one rank copies in place of reducing, which widens the gradients anyway.
            dtype = dtype if source.staging.memory is None else source.staging.memory.dtype
        args, kwargs = tree_map_only(cls, lambda view: view.in_type(dtype), (args, kwargs))
        return func(*args, **kwargs)


class _ReduceScatter:
    """For FSDPModule.set_custom_reduce_scatter(). FSDP2 allocates the input, copies the gradients
    in, allocates the output, and makes the call.
    """

    def __init__(self) -> None:
        self._input: _Staging | None = None  # Until its output has been allocated.
        self._accumulating = False

    def follow(self, parameters: Any) -> None:
        """Gradients that were accumulated without a sync are float32, but only on the ranks that
        had any. All ranks know whether a backward pass skipped the sync, so that decides the type.
        """
        stock = parameters.post_backward

        def post_backward(*unused: Any) -> None:
            stock(*unused)
            self._accumulating = not parameters.reduce_grads

        parameters.post_backward = post_backward

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        is_output, self._input = self._input and self._input.memory is not None, None
        if is_output or self._accumulating or dtype != torch.float32 or is_compiling():
            return torch.empty(size, dtype=dtype, device=device)
        self._input = _Staging(math.prod(size), device)
        return _StagingView.of(self._input, torch.empty(size, dtype=dtype, device="meta"))

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> Any:
        if isinstance(input_tensor, _StagingView):
            memory = input_tensor.staging.memory
            input_tensor = input_tensor.in_type(torch.float32 if memory is None else memory.dtype)
        dtype = None if input_tensor.dtype == output_tensor.dtype else output_tensor.dtype
        name, factor = reduction(op)
        # On NCCL the host would wait for the peers' factors, which in FSDP2 are all the same.
        route = backend_of(group).gpu_route() if name == "PREMUL_SUM" and dtype else None
        if route and route[0] == "nccl" and not output_tensor.is_cpu and not async_op:
            reduce_scatter(input_tensor, group=group, out=output_tensor, dtype=dtype).mul_(factor)
            return None
        started = reduce_scatter(
            input_tensor, op=op, group=group, out=output_tensor, dtype=dtype, async_op=async_op
        )
        return started if async_op else None
