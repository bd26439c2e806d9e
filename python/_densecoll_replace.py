"""Gives densecoll to programs that ask for another backend, for DENSECOLL_REPLACE and replace().

torch makes every group that is not split from another through one function, which is wrapped here.
The group keeps the name that the program asked for, since frameworks choose their paths by it.

Like _densecoll_autoload, this stands outside the `collectives` package, so that `import torch` does
not load that, unless a launcher has started the process.
"""

import contextvars
import functools
import inspect
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import _densecoll_autoload
import _densecoll_torch_versions as versions

VARIABLE = "DENSECOLL_REPLACE"
_REPLACEABLE = ("nccl", "gloo", "mpi")
_OFF = ("off", "0", "false", "no")
_OF_LAUNCHERS = ("PMI", "OMPI_COMM", "MV2_COMM", "MPIRUN_", "SLURM_PROC", "PALS_", "ALPS_", "FLUX_")

_names: tuple[str, ...] = ()
_source = ""  # What turned replacement on, until rank 0 has logged that.
_mistake = ""  # Why the variable's value is invalid.
# While a replaced group is made, what its program asked for.
_asked: contextvars.ContextVar[str | None] = contextvars.ContextVar("asked", default=None)


def parse(value: str, source: str = VARIABLE) -> tuple[str, ...]:
    """The backends in a list such as "nccl,gloo"."""
    words = value.lower().replace(",", " ").split()
    if " ".join(words) in _OFF:
        return ()
    if not set(words) <= set(_REPLACEABLE):
        raise ValueError(
            f"densecoll: {source} is {value!r}, but must list any of nccl, gloo and mpi, as in "
            "nccl,gloo."
        )
    return tuple(name for name in _REPLACEABLE if name in words)


def follow_variable() -> None:
    """A bad value is raised when a group is made, so that other programs and the doctor can run."""
    global _mistake
    try:
        names = parse(os.environ[VARIABLE])
    except ValueError as error:
        _patch_torch()
        _mistake = str(error)
    else:
        start(names, VARIABLE)


def turn_off() -> None:
    """Also for the processes that this one starts."""
    os.environ.pop(VARIABLE, None)
    start((), VARIABLE)


def start(names: tuple[str, ...], source: str) -> None:
    """Replaces these backends and no others. `source` is for the log."""
    global _names, _source, _mistake
    if names:
        _patch_torch()
    if names != _names:
        _names, _source = names, source
    _mistake = ""
    is_launched = any(name.startswith(_OF_LAUNCHERS) for name in os.environ)
    if names and is_launched and not _densecoll_autoload._shadowed():
        from collectives._bootstrap import _launchers

        _launchers.export_for_frameworks()


def applies_to(backend: str) -> bool:
    """Whether a group that asks for this backend gets densecoll on any device."""
    return bool(_replaced_devices(backend))


def asked_for_cuda() -> str | None:
    """If densecoll is to get the CUDA tensors of the group that this thread is making, the backend
    that the program asked for on that device.
    """
    given = versions.argument_of_new_group("backend") or "densecoll"
    if _by_device(given).get("cuda") != "densecoll":
        return None
    return _by_device(_asked.get() or given).get("cuda")


def _by_device(backend: str) -> dict[str, str]:
    return dict(dist.BackendConfig(dist.Backend(backend)).get_device_backend_map())


def _replaced_devices(backend: str) -> dict[str, str]:
    """The devices that get densecoll, each with the backend that torch would have given it."""
    if _mistake:
        raise ValueError(_mistake)
    if not _names:
        return {}
    served = dist.Backend.backend_capability["densecoll"]
    return {
        device: name
        for device, name in _by_device(backend).items()
        if device in served and (name in _names or backend == dist.Backend.UNDEFINED)
    }


def _substitute(backend: str, replaced: dict[str, str]) -> str:
    """What to ask torch for in place of `backend`."""
    asked = _by_device(backend)
    if asked == replaced:
        return "densecoll"
    return ",".join(f"{d}:{'densecoll' if d in replaced else name}" for d, name in asked.items())


def _replacing(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps torch's _new_process_group_helper."""
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def make_group(*positional: Any, **keywords: Any) -> Any:
        arguments = signature.bind(*positional, **keywords).arguments
        backend = arguments["backend"]
        replaced = _replaced_devices(backend)
        if not replaced:
            return stock(*positional, **keywords)
        if arguments["group_size"] == -1:
            arguments |= _mpi_world(arguments["timeout"])
        if dist.is_initialized() and set(_by_device(backend).values()) == {"gloo"}:
            # A side group inherits the default group's GPU, and would connect NCCL for nothing.
            arguments["device_id"] = None
        _announce(dist.get_rank() if dist.is_initialized() else arguments["group_rank"])
        if "cuda" in replaced and "cpu" in _by_device(backend).keys() - replaced.keys():
            _keep_barriers_among_cuda_calls()
        before = _asked.set(backend)
        try:
            group, store = stock(**arguments | {"backend": _substitute(backend, replaced)})
        finally:
            _asked.reset(before)
        # A rank outside the group gets a marker, and a tag may find a group that was made earlier.
        if isinstance(group, dist.ProcessGroup) and group.group_name == arguments["group_name"]:
            _record_name(group, backend)
            _record_type(group, backend, replaced)
        return group, store

    return make_group


def _mpi_world(timeout: timedelta) -> dict[str, Any]:
    """For "mpi", torch skips the rendezvous and leaves the rank and the size to the backend."""
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    return {"store": dist.PrefixStore("default_pg", store), "group_rank": rank, "group_size": size}


def _announce(rank: int) -> None:
    global _source
    if _source and rank == 0:
        sys.stderr.write(f"densecoll: replacing {', '.join(_names)} ({_source})\n")
    _source = ""


def _record_name(group: dist.ProcessGroup, backend: str) -> None:
    """For get_backend() and get_backend_config(), and for the groups that inherit the name."""
    world: Any = dist.distributed_c10d._world
    world.pg_map[group] = backend, world.pg_map[group][1]
    world.pg_backend_config[group] = str(dist.BackendConfig(dist.Backend(backend)))


def _record_type(group: Any, backend: str, replaced: dict[str, str]) -> None:
    """For group.name(), which reports the type of the group's default backend.

    A group holds one backend of each type, so a type that another device still uses is left to it.
    """
    kept = {name for device, name in _by_device(backend).items() if device not in replaced}
    names = [name for name in _REPLACEABLE if name in set(replaced.values()) - kept]
    if "nccl" in names and not torch.accelerator.is_available():
        names.remove("nccl")  # group.barrier() makes a CUDA tensor for that type.
    if not names:
        return
    kind = dist.Backend.backend_type_map[names[0]]
    for device in group._device_types:
        if device.type in replaced or not kept:
            group._register_backend(device, kind, group._get_backend(device))
    if "nccl" not in kept:
        group._set_default_backend(kind)


def _is_served(group: dist.ProcessGroup | None, device: torch.device | None = None) -> bool:
    """Whether the group has densecoll for that device, or for any."""
    if "collectives._extension" not in sys.modules:
        return False
    from collectives._api._info import backend_of

    group = group or dist.group.WORLD
    try:
        return isinstance(group, dist.ProcessGroup) and backend_of(group, device) is not None
    except ValueError:
        return False


@functools.cache
def _keep_barriers_among_cuda_calls() -> None:
    """dist.barrier() prefers a group's backend for the CPU, which knows nothing of our calls."""
    group_class: Any = dist.ProcessGroup
    stock, cpu, gpu = group_class.barrier, torch.device("cpu"), torch.device("cuda")

    def barrier(group: dist.ProcessGroup, *arguments: Any, **named: Any) -> Any:
        if "opts" in named and _is_served(group, gpu) and not _is_served(group, cpu):
            return group._get_backend(gpu).barrier(named["opts"])  # type: ignore[attr-defined]
        return stock(group, *arguments, **named)

    if torch.cuda.is_available():
        group_class.barrier = barrier


def _give_all_gather_base_a_gradient() -> None:
    """torch's backward refuses every name but "nccl" and "xccl"."""
    from torch.distributed.nn.functional import _AllGatherBase

    stock: Callable[..., Any] = _AllGatherBase.backward

    def backward(context: Any, gradient: torch.Tensor) -> Any:
        if not _is_served(context.group, gradient.device):
            return stock(context, gradient)
        import collectives

        return None, collectives.reduce_scatter(gradient, group=context.group), None

    _AllGatherBase.backward = staticmethod(backward)  # type: ignore[method-assign]


@functools.cache
def _patch_torch() -> None:
    versions.wrap_group_maker(_replacing)
    versions.pass_timeouts_on(_is_served)
    _give_all_gather_base_a_gradient()
    has_mpi = dist.is_mpi_available()
    dist.is_mpi_available = lambda: has_mpi or "mpi" in _names
    if not hasattr(torch._C, "_nccl_version"):
        # The profiler and c10d's error log ask for this whenever a group is named "nccl".
        torch.cuda.nccl.version = lambda: (0, 0, 0)
