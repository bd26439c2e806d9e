"""torch's env:// rendezvous under mpirun or srun, or alone, where its variables may be unset."""

import contextlib
import itertools
import multiprocessing
import os
from collections.abc import Iterator
from datetime import timedelta

from torch.distributed import DistBackendError, HashStore, PrefixStore, Store, TCPStore

from collectives import _process, _settings, _torch
from collectives._bootstrap import _hosts, _launchers, _meeting, _siblings
from collectives._bootstrap._meeting import serve
from collectives._monitor import _watchdog

StoreRankSize = tuple[Store, int, int]

# A default group that is made again gets the same store, under a new prefix.
_stores: dict[object, Store] = {}
_attempts = itertools.count()


def rendezvous(
    query: dict[str, str],
    timeout: timedelta,
    stock: Iterator[StoreRankSize],
    is_ours: bool,
    is_complete: bool,
) -> StoreRankSize:
    """`query` is that of the URL. `stock` is torch's own rendezvous, which raises unless its
    variables are complete. `is_ours` says whether the group is to get densecoll.
    """
    launcher = _launchers.detect()
    if is_ours and not (launcher or is_complete):
        _refuse_a_rank_of_unknown_place(query)
        if _is_alone(query):
            return HashStore(), 0, 1
    stated = query.get("world_size") or _launchers.users("WORLD_SIZE")
    if launcher is None or int(stated or launcher.size) != launcher.size:
        own = int(query.get("rank") or os.environ.get("RANK") or 0)
        with _warning_of_a_stall(is_ours, own, "the other ranks"):
            return next(stock)
    rank = int(query.get("rank") or _launchers.users("RANK") or launcher.rank)
    if not 0 <= rank < launcher.size:
        raise ValueError(f"densecoll: the rank is {rank}, but the job has {launcher.size} ranks.")
    _launchers.export(launcher, rank)
    _launchers.note_mpi_owner()
    key = rank, _stated_address()
    if key not in _stores:
        whom = "the other ranks to start MPI" if meets_over_mpi() else "rank 0"
        with _siblings.all_needed(launcher), _warning_of_a_stall(is_ours, rank, whom):
            _stores[key] = _open_store(launcher, rank, timeout)
        # Rank 0 may finish while other ranks are still making groups without it. It then waits for
        # them after Python has shut down, and they still need its store.
        _process.keep_forever(_stores[key])
    _stores[key].set_timeout(timeout)
    return PrefixStore(str(next(_attempts)), _stores[key]), rank, launcher.size


def _warning_of_a_stall(
    is_ours: bool, rank: int, whom: str
) -> contextlib.AbstractContextManager[None]:
    """The stall warning, for the waits that come before there is a store."""
    if not is_ours:
        return contextlib.nullcontext()
    from collectives._extension import _C

    def watch(delay: float) -> _watchdog.Watch:
        yield delay
        _C.log_line(rank, f"init_process_group has waited {delay:g} s for {whom}.")

    options = _torch.argument_of_new_group("pg_options")
    return _watchdog.running(watch(_settings.value_or_default(options, "warn_after")))


def _refuse_a_rank_of_unknown_place(query: dict[str, str]) -> None:
    if (query.get("world_size") or os.environ.get("WORLD_SIZE")) == "1":
        return
    if _launchers.is_child_of_rank():
        raise ValueError(
            "densecoll: a child of an MPI rank is not a rank itself. Pass an init_method or a "
            "store, with rank and world_size."
        )
    if sign := _launchers.sign():
        raise ValueError(
            f"densecoll: {sign} is set, but the launcher has not said how many ranks there are. "
            "Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
        )


def _is_alone(query: dict[str, str]) -> bool:
    """Whether nothing suggests that other ranks exist. Each would train by itself, unnoticed."""
    size = query.get("world_size") or os.environ.get("WORLD_SIZE")
    if (query.get("rank") or os.environ.get("RANK") or "0") != "0":
        return False
    if size:
        return size == "1"
    hints = ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
    hinted = "rank" in query or any(os.environ.get(name) for name in hints)
    return not hinted and multiprocessing.parent_process() is None


def _stated_address() -> tuple[str, int] | None:
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if host and port and not (port.strip().isdecimal() and int(port) < 1 << 16):
        raise ValueError(f"densecoll: MASTER_PORT is {port!r}, but must be from 0 to 65535.")
    return (host, int(port)) if host and port else None


def meets_over_mpi() -> bool:
    """Whether only MPI can tell this job's ranks where rank 0 is."""
    launcher = _launchers.detect()
    if launcher is None or launcher.size == 1 or _stated_address():
        return False
    return not (_launchers.job_id(launcher) and _launchers.first_hosts(launcher))


def _open_store(launcher: _launchers.Launcher, rank: int, timeout: timedelta) -> Store:
    """Rank 0 does not wait for the others here, so that making the group can name the late."""
    size = launcher.size
    if address := _stated_address():
        host, port = address
        if rank > 0:
            return TCPStore(host, port, size, is_master=False, timeout=timeout)
        if _launchers.on_one_host(launcher) and _hosts.resolve(host)[:1] == [_meeting.LOOPBACK]:
            with contextlib.suppress(OSError):  # torch may share the port, or raises its own error.
                return serve(None, size, timeout, port)
        return serve(host, size, timeout, port)
    if size == 1:
        return HashStore()
    if (job := _launchers.job_id(launcher)) and (hosts := _launchers.first_hosts(launcher)):
        store: Store = _meeting.by_name(job, hosts, _launchers.is_first(launcher), size, timeout)
    else:
        store = _open_over_mpi(size, timeout)
    if store.add(f"densecoll/rank/{rank}", 1) > 1:
        raise ValueError(f"densecoll: two of the launcher's processes claim RANK={rank}. Unset it.")
    return store


def _open_over_mpi(size: int, timeout: timedelta) -> Store:
    from collectives._transports import _mpi

    try:
        mpi = _mpi.start(_settings.resolve()["libmpi"], timeout)
    except DistBackendError as error:
        raise DistBackendError(
            f"{error} To do without MPI, set MASTER_ADDR and MASTER_PORT."
        ) from None

    def all_gather(text: str) -> list[str]:
        try:
            return mpi.all_gather(text, timeout)
        except RuntimeError as error:
            raise DistBackendError(f"densecoll: {error}.") from None

    return _meeting.by_gathering(all_gather, mpi.rank, size, timeout)
