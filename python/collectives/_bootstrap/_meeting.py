"""Opens a store on a free port of the first rank, and lets the job's other ranks find it.

The first rank greets whoever connects to it with the job's name and the store's port. So the others
can try several addresses and ports, and never take another program's socket for the store.
"""

import contextlib
import functools
import itertools
import os
import secrets
import socket
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta

from torch.distributed import DistBackendError, TCPStore

from collectives._bootstrap import _hosts

LOOPBACK = "127.0.0.1"
_PORTS = range(61000, 65536)  # Linux picks no free port from these.
_TRIES = 8
_REPLY_S = 2.0


def serve(host: str | None, size: int, timeout: timedelta, port: int = 0) -> TCPStore:
    """Serves a store on all interfaces, or on loopback alone if `host` is None.

    Port 0 stands for a free one.
    """
    store = functools.partial(
        TCPStore, world_size=size, is_master=True, timeout=timeout, wait_for_workers=False
    )
    if host is not None:
        return store(host, port, multi_tenant=port > 0)
    listener = socket.create_server((LOOPBACK, port))
    port = listener.getsockname()[1]
    return store(LOOPBACK, port, multi_tenant=True, master_listen_fd=listener.detach())


def by_name(job: str, hosts: list[str], is_first: bool, size: int, timeout: timedelta) -> TCPStore:
    """Meets on a port that follows from the job's name. The first rank is at one of `hosts`."""
    name = f"densecoll {os.getuid()} {job}"
    start = zlib.crc32(name.encode()) % (len(_PORTS) - _TRIES)
    ports = _PORTS[start : start + _TRIES]
    if is_first:
        return _open(name, hosts == [LOOPBACK], ports, size, timeout)[0]
    return _find(name, hosts, ports, size, timeout, patience=timeout)


def by_gathering(
    all_gather: Callable[[str], list[str]], rank: int, size: int, timeout: timedelta
) -> TCPStore:
    """Meets through a communicator, in which this process has `rank`. Also sets LOCAL_RANK."""
    here = f"{socket.gethostname()} {_hosts.network()}"
    places = all_gather(here)
    os.environ.setdefault("LOCAL_RANK", str(places[:rank].count(here)))
    if rank > 0:
        name, port, *hosts = all_gather("")[0].split()
        return _find(name, hosts, [int(port)], size, timeout, min(timeout, timedelta(seconds=10)))
    is_local, name = len(set(places)) == 1, secrets.token_hex(8)
    store, own_port = _open(name, is_local, [0], size, timeout)
    stated = os.environ.get("MASTER_ADDR", "")
    hosts = [stated, socket.gethostname(), *list(_hosts.addresses().values())[:8]]
    all_gather(" ".join([name, str(own_port), *([LOOPBACK] if is_local else hosts)]))
    return store


def _open(
    name: str, is_local: bool, ports: Sequence[int], size: int, timeout: timedelta
) -> tuple[TCPStore, int]:
    """Returns the store, and the first of `ports` that was free for the greetings."""
    dual = not is_local and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual else socket.AF_INET
    for port in ports:
        try:
            address = LOOPBACK if is_local else "", port
            listener = socket.create_server(
                address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual
            )
            break
        except OSError as error:
            if port == ports[-1]:
                raise DistBackendError(
                    f"densecoll: rank 0 cannot listen for the other ranks: {error}. Set "
                    "MASTER_ADDR and MASTER_PORT."
                ) from None
    store, port = serve(None if is_local else LOOPBACK, size, timeout), listener.getsockname()[1]
    arguments = listener, f"{name} {store.port}".encode(), size - 1
    threading.Thread(target=_greet, args=arguments, name="densecoll", daemon=True).start()
    return store, port


def _greet(listener: socket.socket, greeting: bytes, missing: int) -> None:
    """Ends when all ranks have answered, so that the job's next program cannot find this store."""
    with listener:
        while missing:
            with listener.accept()[0] as rank, contextlib.suppress(OSError):
                rank.settimeout(_REPLY_S)
                rank.sendall(greeting)
                missing -= rank.recv(1) == b"!"


def _find(
    name: str,
    hosts: list[str],
    ports: Sequence[int],
    size: int,
    timeout: timedelta,
    patience: timedelta,
) -> TCPStore:
    began = time.monotonic()
    reasons: dict[str, str] = {}
    known = {host: _hosts.resolve(host) for host in hosts}
    while True:
        for host, port in itertools.product(hosts, ports):
            reason = "the name has no address"
            for address in known[host]:
                try:
                    with socket.create_connection((address, port), _REPLY_S) as first:
                        theirs, _, store = first.recv(1024).decode("latin-1").rpartition(" ")
                        if theirs == name:
                            first.sendall(b"!")
                            return TCPStore(address, int(store), size, False, timeout)
                    reason = "another program listens there"
                except OSError as error:
                    reason = error.strerror or str(error)
            reasons.setdefault(host, f"{host}, port {port}: {reason}")
        if (waited := time.monotonic() - began) > patience.total_seconds():
            raise DistBackendError(
                f"densecoll: reached the timeout of {patience.total_seconds():g} s waiting for "
                f"rank 0 ({'; '.join(reasons.values())}). If it has called init_process_group, "
                "set MASTER_ADDR and MASTER_PORT to where the other ranks can reach it."
            )
        time.sleep(min(max(waited / 8, 0.01), 0.5))
