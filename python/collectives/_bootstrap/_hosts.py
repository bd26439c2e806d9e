"""Tells hosts apart, and finds their addresses."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Callable
from pathlib import Path

_GET_FLAGS, _GET_ADDRESS = 0x8913, 0x8915  # SIOCGIFFLAGS and SIOCGIFADDR
_LOOPBACK, _RUNNING = 0x8, 0x40


def machine() -> str:
    """An id that is equal for processes under one kernel."""
    return _or_name(lambda: Path("/proc/sys/kernel/random/boot_id").read_text().strip())


def network() -> str:
    """An id that is equal for processes that share a loopback interface."""
    return f"{machine()} {_or_name(lambda: os.readlink('/proc/self/ns/net'))}"


def identity() -> str:
    """An id that is equal for processes that count as being on one host.

    Containers often share a host name. Those with a /dev/shm, an IPC namespace or a network of
    their own were not meant to share memory, and count as different hosts.
    """
    ipc = _or_name(lambda: os.readlink("/proc/self/ns/ipc"))
    return f"{network()} {ipc} {_or_name(lambda: str(os.stat('/dev/shm').st_dev))}"


def _or_name(read: Callable[[], str]) -> str:
    try:
        return read()
    except OSError:
        return socket.gethostname()


def resolve(host: str) -> list[str]:
    """A host's numeric addresses, with those of IPv4 first. A name that is unknown has none."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return sorted((str(address[0]) for *_, address in found), key=lambda address: ":" in address)


def address_towards(host: str) -> str | None:
    """The address from which this host reaches that one, unless that is loopback."""
    for address in resolve(host):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect((address, 1))  # This sends nothing.
            if not ipaddress.ip_address(own := route.getsockname()[0]).is_loopback:
                return str(own)
    return None


def addresses() -> dict[str, str]:
    """An address of each interface that is running, other than loopback, by the interface."""
    found: dict[str, str] = {}
    of_ipv6 = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            digits, _, _, scope, _, name = line.split()
            if scope == "00":
                of_ipv6[name] = str(ipaddress.IPv6Address(int(digits, 16)))
    with socket.socket() as asking:
        for _, name in socket.if_nameindex():
            request = struct.pack("64s", name.encode())
            with contextlib.suppress(OSError):  # The interface has no IPv4 address.
                (flags,) = struct.unpack_from("H", fcntl.ioctl(asking, _GET_FLAGS, request), 16)
                if flags & (_RUNNING | _LOOPBACK) == _RUNNING:
                    found |= {name: of_ipv6[name]} if name in of_ipv6 else {}
                    found[name] = socket.inet_ntoa(
                        fcntl.ioctl(asking, _GET_ADDRESS, request)[20:24]
                    )
    return found
