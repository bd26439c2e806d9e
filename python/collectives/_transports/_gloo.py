"""Makes a group's gloo transport."""

import contextlib
import errno
import functools
import os
import secrets
import socket
import struct
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from collectives import _process, _torch
from collectives._bootstrap import _hosts
from collectives._bootstrap._members import Connected, Members, Unavailable, root_of
from collectives._extension import _C

_GLOO: Any = getattr(dist, "ProcessGroupGloo", None)


@contextlib.contextmanager
def _naming_a_shortage() -> Iterator[None]:
    """Raises ThreadShortage for gloo's bare EAGAIN, which means that a thread could not start."""
    try:
        yield
    except RuntimeError as error:
        if str(error) == os.strerror(errno.EAGAIN):
            raise _C.ThreadShortage(_C.THREAD_SHORTAGE) from None
        raise


@contextlib.contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Gives SCHED_BATCH to the threads that start meanwhile, so that waking preempts no other.

    gloo's thread spins until a pair's mutex is free, and a sender holds that while it writes. If
    the peer's reply let the thread take the sender's core, it would spin for a whole time slice.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _host_in(entry: bytes) -> str:
    """The numeric address in a gloo backend's store entry, which torch offers in no other way.

    The entry holds a host name and a sockaddr, each after its length, and then sequence numbers.
    """
    try:
        start = 16 + struct.unpack_from("Q", entry)[0]
        length, family = struct.unpack_from("QH", entry, start - 8)
    except (struct.error, OverflowError):
        length = family = 0
    if family not in (socket.AF_INET, socket.AF_INET6):
        raise RuntimeError("gloo's device has no TCP address. Unset GLOO_DEVICE_TRANSPORT")
    if len(entry) == start + length:  # Pairs that share the device would be mixed up.
        raise RuntimeError(
            "gloo numbers its sockets by rank. Unset GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER"
        )
    if family == socket.AF_INET:
        return socket.inet_ntop(family, entry[start + 4 : start + 8])
    address, scope = struct.unpack_from("16sI", entry, start + 8)
    return socket.inet_ntop(family, address) + (f"%{scope}" if scope else "")


@functools.cache
def _shared_device(kind: str, name: str, process: int) -> Any:
    """A device has a thread that polls, so groups share one. A forked child makes its own."""
    with _starting_batch_threads():
        return _GLOO.create_device(**{kind: name}, lazy_init=False)


@functools.cache
@_naming_a_shortage()
def _shared_prototype(kind: str, names: tuple[str, ...], process: int) -> tuple[Any, str]:
    """A backend of one rank, whose devices and options all pairs take, and its first address."""
    devices, store = [_shared_device(kind, name, process) for name in names], dist.HashStore()
    # Threads would run gloo's collectives, which are not used. If gloo gave up on a pair, a peer
    # that connected late would make it use freed memory.
    options = _torch.gloo_options(devices, threads=0, timeout=timedelta(days=365))
    prototype = _GLOO(store, 0, 1, options)
    host = _host_in(store.get("0/0"))
    _process.keep_forever(prototype)  # A forked child shares its sockets with the parent.
    return prototype, host


def _networks(members: Members) -> tuple[str, list[str]]:
    """This rank's interfaces, or else its one address, and create_device's word for which."""
    address = "127.0.0.1" if members.shares_loopback else _own_address(members)
    names = os.environ.get("GLOO_SOCKET_IFNAME", "").replace(",", " ").split()
    if not names and not members.shares_loopback:
        names = _nccls_interfaces(os.environ.get("NCCL_SOCKET_IFNAME", ""), address)
    return ("interface", names) if names else ("hostname", [address])


def _own_address(members: Members) -> str:
    """The address by which this host reaches the store. Collective.

    The store's own host may reach it by loopback, and takes its route to another rank instead.
    """
    store = root_of(members.store)
    own = _hosts.address_towards(store.host) if isinstance(store, dist.TCPStore) else None
    other = next(filter(None, members.exchange(own)), None)
    if other and (not own or (":" in own) != (":" in other)):  # gloo cannot mix IPv4 and IPv6.
        own = _hosts.address_towards(other)
    own = own or _hosts.address_towards(socket.gethostname())
    return own or next(iter(_hosts.addresses().values()), "127.0.0.1")


def _nccls_interfaces(setting: str, preferred: str) -> list[str]:
    """An interface for each prefix in the list, or exact name after "=". A "^" excludes them."""
    words, addresses = setting.lstrip("^=").replace(",", " ").split(), _hosts.addresses()
    names = sorted(addresses, key=lambda name: addresses[name] != preferred)
    matches = str.__eq__ if "=" in setting[:2] else str.startswith
    choices = [[name for name in names if matches(name, word)] for word in words]
    if setting.startswith("^"):
        choices = [[name for name in names if not any(name in each for each in choices)]]
    return list(dict.fromkeys(each[0] for each in choices if each))


def _listen(host: str) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host, 0, flags=socket.AI_NUMERICHOST)[0]
    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)


def connect(members: Members, settings: dict[str, Any]) -> Connected:
    """Collective over the group's members. It exchanges their addresses, and connects no pair."""
    if _GLOO is None:
        raise Unavailable("this torch was built without gloo")
    kind, names = _networks(members)
    with contextlib.ExitStack() as stack:
        with members.attempt() as entries:
            _, host = _shared_prototype(kind, tuple(names), os.getpid())
            listener = stack.enter_context(_listen(host))
            port = listener.getsockname()[1]
            entries[members.rank] = host, port, secrets.randbits(64), len(names)
        count, own = min(entry[3] for entry in entries), members.networks[members.rank]
        endpoints = [
            _C.GlooEndpoint(host, port, token, network == own, count)
            for (host, port, token, _), network in zip(entries, members.networks, strict=True)
        ]
        prototype, _ = _shared_prototype(kind, tuple(names[:count]), os.getpid())
        try:
            connection = _C.connect_gloo(
                prototype, listener.fileno(), members.rank, endpoints, settings["workspace"]
            )
        except RuntimeError as error:
            raise members.error(f"rank {members.rank} {error}") from None
    return Connected(connection)


def check_network(members: Members, connection: _C.Connection) -> None:
    """Passes a first barrier on a connection that uses gloo."""
    try:
        connection.synchronize(members.timeout)
    except RuntimeError as error:
        hint = "" if "IFNAME" in str(error) else " GLOO_SOCKET_IFNAME chooses the network."
        raise members.error(f"gloo could not connect the ranks: {error}{hint}") from None
