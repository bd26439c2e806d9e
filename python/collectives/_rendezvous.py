"""torch's env:// rendezvous under a bare mpirun or srun, which set none of its variables."""

import ctypes
import itertools
import os
import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlparse

from torch.distributed import DistBackendError, PrefixStore, Store, TCPStore, default_pg_timeout

from collectives import _launchers, _settings

Meeting = tuple[Store, int, int]

# A default group that is made again gets the same store, under a new prefix.
_stores: dict[object, Store] = {}
_meetings = itertools.count()


def rendezvous(
    url: str,
    stock: Callable[..., Iterator[Meeting]],
    missing: ValueError,
    timeout: timedelta = default_pg_timeout,
    **kwargs: Any,
) -> Meeting:
    """Takes over after torch's own handler has raised `missing`. Returns store, rank and size."""
    launcher = _launchers.detect()
    if launcher is None:
        raise missing
    query = dict(parse_qsl(urlparse(url).query))
    rank = int(query.get("rank") or os.environ.get("RANK") or launcher.rank)
    size = int(query.get("world_size") or os.environ.get("WORLD_SIZE") or launcher.size)
    if size != launcher.size:
        raise missing
    address = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if (rank, address) not in _stores:
        if all(address):
            query |= {"rank": str(rank), "world_size": str(size)}
            store = next(stock(f"env://?{urlencode(query)}", timeout=timeout, **kwargs))[0]
        else:
            store = _open_store(rank, size, timeout)
        # Rank 0 may finish while others are still making groups without it. It then waits for them
        # after Python has shut down, so its store must outlive every Python object.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(store))
        _stores[rank, address] = store
    _stores[rank, address].set_timeout(timeout)
    return PrefixStore(str(next(_meetings)), _stores[rank, address]), rank, size


def _open_store(rank: int, size: int, timeout: timedelta) -> Store:
    """Rank 0 opens a store on a free port, and tells the others over MPI."""
    from collectives import _mpi

    mpi = _mpi.start(_settings.resolve()["libmpi"], timeout)

    def all_gather(text: str) -> list[str]:
        try:
            return mpi.all_gather(text, timeout)
        except RuntimeError as error:
            raise DistBackendError(f"densecoll: {error}.") from None

    own_host = socket.gethostname()
    ranks, hosts = zip(*(entry.split() for entry in all_gather(f"{rank} {own_host}")), strict=True)
    if sorted(map(int, ranks)) != list(range(size)):
        raise DistBackendError(f"densecoll: the processes claim ranks {', '.join(ranks)}.")
    os.environ.setdefault("LOCAL_RANK", str(hosts[: mpi.rank].count(own_host)))

    store, address = None, ""
    if rank == 0:
        store = _serve(len(set(hosts)) == 1, size, timeout)
        address = f"{store.host} {store.port}"
    host, port = all_gather(address)[ranks.index("0")].split()
    return store or TCPStore(host, int(port), size, is_master=False, timeout=timeout)


def _serve(one_host: bool, size: int, timeout: timedelta) -> TCPStore:
    if one_host:
        host = "127.0.0.1"
        listener = socket.create_server((host, 0))
        port, descriptor = listener.getsockname()[1], listener.detach()
    else:
        host, port, descriptor = os.environ.get("MASTER_ADDR") or socket.gethostname(), 0, None
    return TCPStore(
        host,
        port,
        size,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=descriptor,
    )
