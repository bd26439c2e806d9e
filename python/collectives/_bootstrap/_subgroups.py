"""What a subgroup needs from the ranks of a launched job that are not its members.

A job starts MPI only for a group that uses it, but MPI_Init needs all ranks. torch calls no backend
on a rank that is left out of a new_group, so its function that makes groups is wrapped.
"""

import atexit
import contextlib
import functools
import inspect
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from _densecoll_autoload import is_densecoll
from _densecoll_torch_versions import argument_of_new_group, wrap_group_maker
from collectives import _settings
from collectives._bootstrap import _launchers
from collectives._bootstrap._members import Members, Unavailable
from collectives._transports import _mpi

_EXIT_PATIENCE_S = 10
# torch may ask twice on a rank that a split leaves out, and that rank would then try alone.
_mpi_is_unavailable = False


@functools.cache
def include_other_ranks() -> None:
    wrap_group_maker(_including)


def _including(stock: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def make_group(*positional: Any, **keywords: Any) -> Any:
        arguments = signature.bind(*positional, **keywords).arguments
        ranks = arguments["global_ranks_in_group"]
        # Only new_group has this argument. Without it, all ranks of the job make the call.
        by_all = argument_of_new_group("use_local_synchronization") is False
        launcher = by_all and is_densecoll(arguments["backend"]) and _launchers.detect()
        if not (launcher and 0 < len(ranks) < launcher.size == dist.get_world_size()):
            return stock(*positional, **keywords)
        store = dist.PrefixStore(f"densecoll/{arguments['group_name']}", arguments["store"])
        options, timeout = arguments.get("backend_options"), arguments["timeout"]
        start_mpi_if_asked(store, dist.get_rank(), launcher.size, options, timeout)
        made = stock(*positional, **keywords)
        if 0 not in ranks and dist.get_rank() == 0:
            atexit.register(_serve_until_made, store)
        elif 0 not in ranks and dist.get_rank() == min(ranks):
            store.set("made", "")
        return made

    return make_group


def start_mpi_if_asked(
    store: dist.Store, rank: int, size: int, options: object, timeout: timedelta
) -> None:
    """Collective over `size` ranks, of which some are about to make a group with these options."""
    global _mpi_is_unavailable
    names = "cpu", "cuda", "reduce", "libmpi"
    settings = {name: _settings.value_or_default(options, name) for name in names}
    is_forced = "mpi" in settings.values()
    if not _mpi.is_asked_for(settings) or (_mpi_is_unavailable and not is_forced):
        return
    if _mpi.is_running() or not (launcher := _launchers.detect()) or launcher.size != size:
        return
    members = Members.of(dist.PrefixStore("densecoll/mpi", store), rank, size, "subgroup", timeout)
    try:
        _mpi.start_together(members, settings)
    except Unavailable as why:
        _mpi_is_unavailable = True
        if is_forced:
            raise dist.DistBackendError(f"densecoll: a subgroup asks for MPI, but {why}.") from None


def _serve_until_made(store: dist.Store) -> None:
    """Rank 0 may finish while others are still making a group, for which they need its store."""
    with contextlib.suppress(RuntimeError):
        while not (hasattr(sys, "last_traceback") or store.check(["made"])):
            if time.monotonic() > _end_of_patience():
                return
            time.sleep(0.01)


@functools.cache
def _end_of_patience() -> float:
    return time.monotonic() + _EXIT_PATIENCE_S
