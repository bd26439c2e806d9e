"""What a subgroup needs from the ranks of a launched job that are not its members.

A job starts MPI only for a group that uses it, but MPI_Init needs all ranks. torch calls no backend
on a rank that is left out of a new_group, so its function that makes groups is wrapped.
"""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from collectives import _process, _settings, _torch
from collectives._bootstrap import _launchers
from collectives._bootstrap._members import Members, Unavailable
from collectives._bootstrap._replace import is_densecoll
from collectives._transports import _mpi

# torch may ask twice on a rank that a split leaves out, and that rank would then try alone.
_mpi_is_unavailable = False


@functools.cache
def include_other_ranks() -> None:
    _torch.wrap_group_maker(_make_group)


def _make_group(stock: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    ranks = arguments["global_ranks_in_group"]
    # Only new_group has this argument. Without it, all ranks of the job make the call.
    by_all = _torch.argument_of_new_group("use_local_synchronization") is False
    launcher = by_all and is_densecoll(arguments["backend"]) and _launchers.detect()
    if not (launcher and 0 < len(ranks) < launcher.size == dist.get_world_size()):
        return stock(**arguments)
    store = dist.PrefixStore(f"densecoll/{arguments['group_name']}", arguments["store"])
    options, timeout = arguments.get("backend_options"), arguments["timeout"]
    start_mpi_if_asked(store, dist.get_rank(), launcher.size, options, timeout)
    made = stock(**arguments)
    if 0 not in ranks and dist.get_rank() == 0:
        _process.keep_forever(store)
        _process.state.groups_of_others.append(store)
    elif 0 not in ranks and dist.get_rank() == min(ranks):
        store.set("made", "")
    return made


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
    members = Members(dist.PrefixStore("densecoll/mpi", store), rank, size, "subgroup", timeout)
    try:
        _mpi.start_together(members, settings)
    except Unavailable as why:
        _mpi_is_unavailable = True
        if is_forced:
            raise dist.DistBackendError(f"densecoll: a subgroup asks for MPI, but {why}.") from None
