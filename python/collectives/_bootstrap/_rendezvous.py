"""torch's env:// rendezvous under mpirun or srun, or alone, where its variables may be unset."""

import contextlib
import ctypes
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

from torch.distributed import (
    DistBackendError,
    HashStore,
    PrefixStore,
    Store,
    TCPStore,
    default_pg_timeout,
)

from _densecoll_autoload import asks_for_densecoll, lacks_a_variable
from collectives import _settings
from collectives._bootstrap import _hosts, _launchers, _meeting, _siblings
from collectives._bootstrap._meeting import serve

StoreRankSize = tuple[Store, int, int]

# A default group that is made again gets the same store, under a new prefix.
_stores: dict[object, Store] = {}
_attempts = itertools.count()


def rendezvous(
    url: str,
    stock: Callable[..., Iterator[StoreRankSize]],
    timeout: timedelta = default_pg_timeout,
    **kwargs: Any,
) -> StoreRankSize:
    """Returns the store, the rank and the size. `stock` is torch's own handler."""
    launcher = _launchers.detect()
    query = dict(parse_qsl(urlparse(url).query))
    stated = query.get("world_size") or _launchers.users("WORLD_SIZE")
    if launcher is None or int(stated or launcher.size) != launcher.size:
        try:
            own = int(query.get("rank") or os.environ.get("RANK") or 0)
            with _siblings.warning_of_a_stall(own, "the other ranks"):
                return next(stock(url, timeout=timeout, **kwargs))
        except ValueError as missing:
            if launcher or not (lacks_a_variable(missing) and asks_for_densecoll()):
                raise
            return _alone(query, missing)
    rank = int(query.get("rank") or _launchers.users("RANK") or launcher.rank)
    if not 0 <= rank < launcher.size:
        raise ValueError(f"densecoll: the rank is {rank}, but the job has {launcher.size} ranks.")
    _launchers.export(launcher, rank)
    _launchers.note_mpi_owner()
    key = rank, _stated_address()
    if key not in _stores:
        whom = "the other ranks to start MPI" if meets_over_mpi() else "rank 0"
        with _siblings.all_needed(), _siblings.warning_of_a_stall(rank, whom):
            _stores[key] = _open_store(launcher, rank, timeout)
        keep_until_exit(_stores[key])
    _stores[key].set_timeout(timeout)
    return PrefixStore(str(next(_attempts)), _stores[key]), rank, launcher.size


def _alone(query: dict[str, str], missing: ValueError) -> StoreRankSize:
    """A group of one, unless other ranks may exist."""
    if _launchers.is_child_of_rank() and not _is_one(query):
        raise ValueError(
            f"{missing}. densecoll: a child of an MPI rank is not a rank itself. Pass an "
            "init_method or a store, with rank and world_size."
        ) from None
    if (sign := _launchers.sign()) and not _is_one(query):
        raise ValueError(
            f"{missing}. densecoll: {sign} is set, but the launcher has not said how many "
            "ranks there are. Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
        ) from None
    if not _is_alone(query):
        raise missing
    return HashStore(), 0, 1


def keep_until_exit(store: Store) -> None:
    """Leaks the store, so that it outlives every Python object.

    Rank 0 may finish while other ranks are still making groups without it. It then waits for them
    after Python has shut down, and they still need its store.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(store))


def _is_one(query: dict[str, str]) -> bool:
    return (query.get("world_size") or os.environ.get("WORLD_SIZE")) == "1"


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
