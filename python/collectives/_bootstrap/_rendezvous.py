"""torch's env:// rendezvous without its variables: under a bare mpirun or srun, or alone."""

import ctypes
import ipaddress
import itertools
import multiprocessing
import os
import socket
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlparse

from torch.distributed import (
    DistBackendError,
    HashStore,
    PrefixStore,
    Store,
    TCPStore,
    default_pg_timeout,
)
from torch.distributed import distributed_c10d as c10d

import _densecoll_replace
from collectives import _settings
from collectives._bootstrap import _hosts, _launchers, _siblings

StoreRankSize = tuple[Store, int, int]

# Launchers that _launchers.detect() cannot read give each rank one of these.
_SIGNS_OF_A_LAUNCHER = (
    "PMI_ID",
    "PMI_PORT",
    "PMI_FD",
    "PMIX_RANK",
    "PALS_RANKID",
    "ALPS_APP_PE",
    "FLUX_TASK_RANK",
)

# A default group that is made again gets the same store, under a new prefix.
_stores: dict[object, Store] = {}
_attempts = itertools.count()


def rendezvous(
    url: str,
    stock: Callable[..., Iterator[StoreRankSize]],
    missing: ValueError,
    timeout: timedelta = default_pg_timeout,
    **kwargs: Any,
) -> StoreRankSize:
    """Takes over after torch's own handler has raised `missing`. Returns store, rank and size."""
    launcher = _launchers.detect()
    query = dict(parse_qsl(urlparse(url).query))
    if launcher is None:
        if _launchers.is_child_of_rank() and not _is_one(query) and _asks_for_densecoll():
            raise ValueError(
                f"{missing}. densecoll: a child of an MPI rank is not a rank itself. Pass an "
                "init_method or a store, with rank and world_size."
            ) from None
        sign = next(filter(os.environ.get, _SIGNS_OF_A_LAUNCHER), None)
        if sign and not _is_one(query) and _asks_for_densecoll():
            raise ValueError(
                f"{missing}. densecoll: {sign} is set, but the launcher has not said how many "
                "ranks there are. Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
            ) from None
        if not _is_alone(query) or not _asks_for_densecoll():
            raise missing
        return HashStore(), 0, 1
    _launchers.export_local_rank()
    rank = int(query.get("rank") or os.environ.get("RANK") or launcher.rank)
    size = int(query.get("world_size") or os.environ.get("WORLD_SIZE") or launcher.size)
    if size != launcher.size:
        raise missing
    address = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if (rank, address) not in _stores:
        with _siblings.all_needed():
            if not all(address):
                store: Store | None = _open_store(rank, size, timeout)
            else:
                store = _serve_at_master_addr(launcher, rank, timeout)
            if store is None:
                query |= {"rank": str(rank), "world_size": str(size)}
                store = next(stock(f"env://?{urlencode(query)}", timeout=timeout, **kwargs))[0]
        keep_until_exit(store)
        _stores[rank, address] = store
    _stores[rank, address].set_timeout(timeout)
    return PrefixStore(str(next(_attempts)), _stores[rank, address]), rank, size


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


def _asks_for_densecoll() -> bool:
    """Reads the backend off the stack. torch does not pass it, and others must still raise."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "init_process_group" and frame.f_globals is vars(c10d):
            backend = str(frame.f_locals.get("backend")).lower()
            return "densecoll" in backend or _densecoll_replace.applies_to(backend)
    return False


def _open_store(rank: int, size: int, timeout: timedelta) -> Store:
    """Rank 0 opens a store on a free port, and tells the others over MPI."""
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

    own_host = f"{socket.gethostname()} {_hosts.network()}"
    entries = all_gather(f"{rank} {own_host}")
    ranks, hosts = zip(*(entry.split(maxsplit=1) for entry in entries), strict=True)
    if sorted(map(int, ranks)) != list(range(size)):
        raise DistBackendError(f"densecoll: the processes claim ranks {', '.join(ranks)}.")
    os.environ.setdefault("LOCAL_RANK", str(hosts[: mpi.rank].count(own_host)))

    store, address = None, ""
    if rank == 0:
        name = os.environ.get("MASTER_ADDR") or socket.gethostname()
        store = serve(None if len(set(hosts)) == 1 else name, size, timeout)
        address = f"{store.host} {store.port}"
    host, port = all_gather(address)[ranks.index("0")].split()
    return store or TCPStore(host, int(port), size, is_master=False, timeout=timeout)


def _serve_at_master_addr(
    launcher: _launchers.Launcher, rank: int, timeout: timedelta
) -> Store | None:
    """Serves the store on loopback alone, if all ranks look there. torch's listens everywhere."""
    if rank != 0 or not _launchers.on_one_host(launcher):
        return None
    try:
        host = socket.gethostbyname(os.environ["MASTER_ADDR"])
        if not ipaddress.ip_address(host).is_loopback:
            return None
        listener = socket.create_server((host, int(os.environ["MASTER_PORT"])))
    except (OSError, ValueError, OverflowError):  # torch may cope, or will raise its own error.
        return None
    return _serve_on(listener, launcher.size, timeout)


def serve(host: str | None, size: int, timeout: timedelta) -> TCPStore:
    """Serves a store on a free port, and on loopback alone if `host` is None."""
    if host is None:
        return _serve_on(socket.create_server(("127.0.0.1", 0)), size, timeout)
    return TCPStore(host, 0, size, is_master=True, timeout=timeout, wait_for_workers=False)


def _serve_on(listener: socket.socket, size: int, timeout: timedelta) -> TCPStore:
    host, port = listener.getsockname()
    return TCPStore(
        host,
        port,
        size,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
