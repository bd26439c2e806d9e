"""Gives densecoll to programs that ask for another backend, for DENSECOLL_REPLACE and replace().

torch makes every group that is not split from another through one function, which is wrapped here.
The group keeps the name that the program asked for, since frameworks choose their paths by it.
"""

import contextvars
import functools
import os
import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from collectives import _torch
from collectives._api._functional import reduce_scatter
from collectives._api._info import backend_of
from collectives._bootstrap import _launchers

VARIABLE = "DENSECOLL_REPLACE"
_REPLACEABLE = ("nccl", "gloo", "mpi")
_SERVED = ("cpu", "cuda")
_OFF = ("off", "0", "false", "no")

_names: tuple[str, ...] = ()
_source = ""  # What turned replacement on, until rank 0 has logged that.
_mistake = ""  # Why the variable's value is invalid.
# While a replaced group is made, what its program asked for.
_asked: contextvars.ContextVar[str | None] = contextvars.ContextVar("asked", default=None)


def replace(backend: str | Iterable[str], *more: str) -> None:
    """From now on, a group that asks for one of these backends, or for none, gets densecoll.

    They are any of "nccl", "gloo" and "mpi", as in `replace("nccl", "gloo")`. They take the place
    of DENSECOLL_REPLACE and of any earlier call, so `replace([])` turns replacement off. Groups
    that exist stay as they are. Every rank must make the same call.
    """
    is_list = isinstance(backend, Iterable) and not isinstance(backend, str)
    given: list[Any] = [*(backend if is_list else [backend]), *more]
    if not all(isinstance(name, str) for name in given):
        raise TypeError(
            f'densecoll: replace() takes the names of backends, such as "nccl", not {given!r}.'
        )
    start(parse(",".join(given), "the argument of replace()"), "collectives.replace")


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


def follow_variable(value: str) -> None:
    """A bad value is raised when a group is made, so that other programs and the doctor can run."""
    global _mistake
    try:
        names = parse(value)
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
        _launchers.export_for_frameworks()
    if names != _names:
        _names, _source = names, source
    _mistake = ""


def is_densecoll(backend: object) -> bool:
    """Whether a group that asks for this backend gets densecoll on any device."""
    name = str(backend).lower()
    return "densecoll" in name or bool(_replaced_devices(name))


def asked_for_cuda() -> str | None:
    """If densecoll is to get the CUDA tensors of the group that this thread is making, the backend
    that the program asked for on that device.
    """
    given = _torch.argument_of_new_group("backend") or "densecoll"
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
    return {
        device: name
        for device, name in _by_device(backend).items()
        if device in _SERVED and (name in _names or backend == dist.Backend.UNDEFINED)
    }


def _make_group(stock: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    backend = arguments["backend"]
    replaced = _replaced_devices(backend)
    if not replaced:
        return stock(**arguments)
    asked = _by_device(backend)
    kept = {device: name for device, name in asked.items() if device not in replaced}
    if arguments["group_size"] == -1:
        arguments |= _mpi_world(arguments["timeout"])
    if dist.is_initialized() and set(asked.values()) == {"gloo"}:
        # A side group inherits the default group's GPU, and would connect NCCL for nothing.
        arguments["device_id"] = None
    _announce(dist.get_rank() if dist.is_initialized() else arguments["group_rank"])
    if "cuda" in replaced and "cpu" in kept:
        _keep_barriers_among_cuda_calls()
    mixed = ",".join(f"{device}:{kept.get(device, 'densecoll')}" for device in asked)
    before = _asked.set(backend)
    try:
        group, store = stock(**arguments | {"backend": mixed if kept else "densecoll"})
    finally:
        _asked.reset(before)
    # A rank outside the group gets a marker, and a tag may find a group that was made earlier.
    if isinstance(group, dist.ProcessGroup) and group.group_name == arguments["group_name"]:
        # For get_backend() and get_backend_config(), and for the groups that inherit the name.
        _torch.world.pg_map[group] = backend, _torch.world.pg_map[group][1]
        _torch.world.pg_backend_config[group] = str(dist.BackendConfig(dist.Backend(backend)))
        _record_type(group, replaced, set(kept.values()))
    return group, store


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


def _record_type(group: dist.ProcessGroup, replaced: dict[str, str], kept: set[str]) -> None:
    """For group.name(), which reports the type of the group's default backend.

    A group holds one backend of each type, so a type that another device still uses is left to it.
    """
    names = [name for name in _REPLACEABLE if name in set(replaced.values()) - kept]
    if "nccl" in names and not torch.accelerator.is_available():
        names.remove("nccl")  # group.barrier() makes a CUDA tensor for that type.
    if names:
        kind, devices = dist.Backend.backend_type_map[names[0]], replaced if kept else _SERVED
        _torch.set_backend_type(group, kind, [*devices], as_default="nccl" not in kept)


def _is_served(group: dist.ProcessGroup | None, device: torch.device | None = None) -> bool:
    """Whether the group has densecoll for that device, or for any."""
    if "collectives._extension" not in sys.modules:
        return False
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
            return _torch.backends_of(group, gpu)[0].barrier(named["opts"])
        return stock(group, *arguments, **named)

    if torch.cuda.is_available():
        group_class.barrier = barrier


def _give_all_gather_base_a_gradient() -> None:
    """torch's backward refuses every name but "nccl" and "xccl"."""
    function = _torch.all_gather_base_function()
    stock = function.backward

    def backward(context: Any, gradient: torch.Tensor) -> Any:
        if not _is_served(context.group, gradient.device):
            return stock(context, gradient)
        return None, reduce_scatter(gradient, group=context.group), None

    function.backward = staticmethod(backward)


@functools.cache
def _patch_torch() -> None:
    _torch.check_replaceable()
    _torch.wrap_group_maker(_make_group)
    _torch.pass_timeouts_on(_is_served)
    _give_all_gather_base_a_gradient()
    has_mpi = dist.is_mpi_available()
    dist.is_mpi_available = lambda: has_mpi or "mpi" in _names
    if not dist.is_nccl_available():
        # The profiler and c10d's error log ask for this whenever a group is named "nccl".
        torch.cuda.nccl.version = lambda: (0, 0, 0)
