"""The private names of torch that the package uses, and what differs between torch 2.11 and 2.15.

For C++, see csrc/base/torch_versions.h. tests/torch/test_footprint.py lists the names here that a
version of torch lacks.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._library.effects import EffectType
from torch.utils import _pytree

_MINOR = int(torch.__version__.split(".")[1])
c10d: Any = dist.distributed_c10d
_native: Any = torch._C._distributed_c10d

world = c10d._world
default_group: Callable[[], dist.ProcessGroup] = c10d._get_default_group
default_store: Callable[[], dist.Store] = c10d._get_default_store
group_named: Callable[[str], dist.ProcessGroup] = c10d._resolve_process_group
BackendOptions = _native.Backend.Options
FactoryArguments = c10d._DistributedBackendOptions
assume: Callable[[Any], None] = torch._check
tree_map_only = _pytree.tree_map_only


def backends_of(group: Any, device: torch.device | None = None) -> list[Any]:
    """The group's backend for that device, if it has one, or those for all devices."""
    kinds = [kind for kind in group._device_types if device is None or kind.type == device.type]
    return [group._get_backend(kind) for kind in kinds]


def subgroup(
    name: str, members: list[int], timeout: timedelta, options: object = None
) -> dist.ProcessGroup:
    """Makes a densecoll group directly. new_group() needs all ranks, or a count that may differ."""
    default = default_group()
    place = len(members), members.index(default.rank()), members
    how = {"backend_options": options, "timeout": timeout, "device_id": default.bound_device_id}
    made = c10d._new_process_group_helper(*place, "densecoll", default_store(), name, **how)
    group: dist.ProcessGroup = made[0]
    world.pg_group_ranks[group] = {member: rank for rank, member in enumerate(members)}
    return group


def set_backend_type(group: Any, kind: Any, devices: list[str], as_default: bool) -> None:
    """Files the group's backends for these types of device under another BackendType."""
    for device in group._device_types:
        if device.type in devices:
            group._register_backend(device, kind, group._get_backend(device))
    if as_default:
        group._set_default_backend(kind)


def gloo_options(devices: list[Any], threads: int, timeout: timedelta) -> Any:
    options = _native.ProcessGroupGloo._Options()
    options._devices, options._threads, options._timeout = devices, threads, timeout
    return options


def set_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def has_cuda_context(index: int) -> bool:
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined, unused-ignore]


def is_traced_by_proxy() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def all_gather_base_function() -> Any:
    from torch.distributed.nn.functional import _AllGatherBase

    return _AllGatherBase


def fsdp_parameters(module: Any) -> Any:
    return module._get_fsdp_state()._fsdp_param_group


def flight_recorder_dump() -> bytes:
    return bytes(_native._dump_fr_trace())


def join_flight_recorder(dump: Callable[..., bytes], dump_json: Callable[..., bytes]) -> None:
    """libtorch does not export its flight recorder, so these two add our entries to its dumps."""
    _native._dump_fr_trace = functools.partial(dump, _native._dump_fr_trace)
    _native._dump_fr_trace_json = functools.partial(dump_json, _native._dump_fr_trace_json)
    if _MINOR >= 15:  # torch's own hook would record most calls again, and misses direct ones.
        getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add("densecoll")


def hide_from_new_group(backend_class: type) -> None:
    """With `device_id=`, new_group() offers any backend that can split to NCCL as the one to split
    from, and NCCL raises unless it is its own. 2.15 first compares the groups' names, but a
    replaced group is named "nccl" too.
    """
    stock = c10d._get_split_source

    def unless_ours(*arguments: Any) -> Any:
        source = stock(*arguments)
        return None if isinstance(source, backend_class) else source

    c10d._get_split_source = unless_ours


def wrap_group_maker(make: Callable[[Callable[..., Any], dict[str, Any]], Any]) -> None:
    """Wraps the function that makes process groups. `make` gets that function and its arguments.

    Its callers look it up at each call, so it does not matter who has imported them.
    """
    stock = c10d._new_process_group_helper
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def make_group(*positional: Any, **keywords: Any) -> Any:
        return make(stock, signature.bind(*positional, **keywords).arguments)

    c10d._new_process_group_helper = make_group


def check_replaceable() -> None:
    if not str(torch.__version__).startswith(tuple(f"2.{minor}." for minor in range(11, 16))):
        raise RuntimeError(
            f"densecoll: cannot replace a backend in torch {torch.__version__}, since it knows "
            "only how releases 2.11 to 2.15 make their groups. Install one of those, or do without "
            'DENSECOLL_REPLACE and collectives.replace, and ask for "densecoll" by name.'
        )


def pass_timeouts_on(is_ours: Callable[..., bool]) -> None:
    """Before 2.14, these two functions change only the instances of torch's own backends."""
    if _MINOR >= 14:
        return
    stock, stock_extend = c10d._set_pg_timeout, c10d._add_ephemeral_timeout_for_all_pgs

    def set_timeout(timeout: timedelta, group: Any = None) -> None:
        if is_ours(group):
            (group or default_group()).set_timeout(timeout)
        else:
            stock(timeout, group)

    def extend(timeout: timedelta) -> None:
        stock_extend(timeout)
        gpu = torch.device("cuda")
        for group in world.pg_map:
            if is_ours(group, gpu):
                group._get_backend(gpu)._add_ephemeral_timeout(timeout)

    c10d._set_pg_timeout, c10d._add_ephemeral_timeout_for_all_pgs = set_timeout, extend


def nccl2_factory() -> Callable[[Any, Any], Any] | None:
    """What makes "nccl", unless that is ProcessGroupNCCL. It is not by default from 2.15 on."""
    if _MINOR < 14:
        return None
    c10d.Backend._ensure_backend_registered("nccl")
    factory: Callable[[Any, Any], Any] = c10d.Backend._plugins["NCCL"].creator_fn
    return None if factory is c10d._create_nccl_process_group else factory


def nccl_connects_at_once() -> bool:
    """Whether "nccl" makes its communicator with the group, even without `device_id=`."""
    return _MINOR >= 15 and dist.is_nccl_available() and nccl2_factory() is not None


def declare_ordered(library: torch.library.Library, name: str) -> None:
    library._register_effectful_op(name, EffectType.ORDERED)


def keep_compiled_order(operator: Any) -> None:
    """Before 2.15, inductor files the order of effectful operators under names that its scheduler
    never looks up, and may then reorder them to save memory, differently on each rank. This gives
    one operator a lowering that states the order.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if _MINOR >= 15 or lowering is None or operator in lowering.lowerings:
        return
    from torch._inductor.virtualized import V

    fallback = lowering.fallback_handler(operator, add_to_fallback_set=False)

    def after_the_last_effect(*args: Any, **kwargs: Any) -> Any:
        first = len(V.graph.operations)
        result = fallback(*args, **kwargs)
        if last := V.graph.effectful_ops.get(EffectType.ORDERED):
            for operation in V.graph.operations[first:]:
                V.graph.additional_star_deps[operation.get_operation_name()].add(last.get_name())
        return result

    lowering.lowerings[operator] = after_the_last_effect


def keep_out_of_recomputation(operator: Any) -> None:
    """A compiled activation checkpoint cannot run an effectful operator again, so its result has to
    be saved. Called while the operator is traced.

    Older versions take the node's tag from the tracer's current metadata. Newer ones set it
    afterwards, in a dispatch mode, from the checkpoint's policy.
    """
    from torch.fx import traceback
    from torch.utils.checkpoint import CheckpointPolicy

    if "recompute" in traceback.current_meta:
        traceback.current_meta["recompute"] = CheckpointPolicy.MUST_SAVE
    _save_when_compiled(operator)


@functools.cache
def _save_when_compiled(operator: Any) -> None:
    checkpoint: Any = torch.utils.checkpoint

    def dispatch(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        policy = mode.policy_fn
        if checkpoint._is_compiling(func, args, kwargs):
            mode.policy_fn = lambda *_, **__: checkpoint.CheckpointPolicy.MUST_SAVE
        try:
            return mode.__torch_dispatch__(func, types, args, kwargs)
        finally:
            mode.policy_fn = policy

    torch.library.register_torch_dispatch(operator, checkpoint._CachingTorchDispatchMode, dispatch)


def tracing_a_checkpoint() -> bool:
    """While a graph is traced, whether this is inside an activation checkpoint.

    In 2.13 and 2.14, a graph that has DTensors fails if it repeats a random operator in backward.
    """
    from torch.fx import traceback
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
    from torch.utils.checkpoint import _CachingTorchDispatchMode

    modes = _get_current_dispatch_mode_stack()
    tagging = any(isinstance(mode, _CachingTorchDispatchMode) for mode in modes)
    return tagging or "recompute" in traceback.current_meta


def argument_of_new_group(name: str) -> Any:
    """An argument for the group that this thread is making, or None. torch tells a backend of its
    `group_desc` only after the backend has been made, and never of its `backend` string.
    """
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is vars(c10d) and name in frame.f_code.co_varnames:
            return frame.f_locals.get(name)
        frame = frame.f_back
    return None


def fsdp_copy_in() -> Any:
    """The operator with which FSDP2 copies gradients into the input of a reduce-scatter."""
    return torch.ops.fsdp.chunk_cat_mixed_dtype if _MINOR >= 15 else torch.ops.fsdp.chunk_cat


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, grad_placements: Any) -> Any:
        ctx.spec, ctx.placements = x._spec, grad_placements
        return x.to_local().view_as(x._local_tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        from torch.distributed.tensor import DTensor, _utils

        mesh, shape = ctx.spec.mesh, ctx.spec.shape
        strides = tuple(_utils.compute_global_tensor_info(gradient, mesh, ctx.spec.placements)[1])
        return DTensor.from_local(gradient, mesh, ctx.placements, shape=shape, stride=strides), None


def to_local(x: Any, grad_placements: Any) -> torch.Tensor:
    """DTensor.to_local(). In older versions, its backward silently drops a second derivative."""
    if _MINOR >= 13:
        return x.to_local(grad_placements=grad_placements)  # type: ignore[no-any-return]
    return _ToLocal.apply(x, grad_placements)  # type: ignore[no-untyped-call, no-any-return]
