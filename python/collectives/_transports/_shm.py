"""Makes a group's shared-memory transport.

A host's first rank makes the segment, and hands its descriptor to the others over a Unix socket.
Neither has a name in any file system, so nothing can be left behind.
"""

import contextlib
import os
import secrets
import socket
import struct
from typing import Any

from collectives._bootstrap._members import Connected, Members, Unavailable
from collectives._extension import _C, instruction_set

_TOKEN_BYTES = 16
_READS = {
    "on": "large blocks are read from the peers' tensors",
    "auto": "large blocks are read from the peers' tensors, which measured faster",
    "slower": "reading the peers' tensors measured slower than shared buffers",
    "off": "reading the peers' tensors is turned off",
    "not_permitted": "reading the peers' tensors is not permitted",
}


def connect(members: Members, settings: dict[str, Any]) -> Connected:
    """Collective over the group's members."""
    if len(members.hosts) > 1:
        raise Unavailable(f"the ranks are on {len(members.hosts)} hosts", expected=True)
    return connect_within_hosts(members, settings)


def connect_within_hosts(members: Members, settings: dict[str, Any]) -> Connected:
    """Connects this rank to those of its host. Collective over the group's members."""
    ranks = next(host for host in members.hosts if members.rank in host)
    layout = _C.SegmentLayout(len(ranks), settings["workspace"], members.size)
    with contextlib.ExitStack() as stack:
        side = (_Server if members.rank == ranks[0] else _Client)(members, ranks, layout, stack)
        address = members.attempt(side.listen)[ranks[0]]
        members.attempt(lambda: side.connect(address))
        made: list[_C.ShmConnection] = []
        members.attempt(
            lambda: made.append(
                _C.ShmConnection(side.segment(), layout, ranks.index(members.rank), ranks)
            )
        )
    wanted, isa = getattr(_C.Reads, settings["shm_read"]), instruction_set(settings["isa"])
    try:
        reads = made[0].connect(wanted, isa, members.timeout)
    except RuntimeError as error:
        raise members.error(str(error)) from None
    return Connected(made[0], _READS[reads.name] if len(ranks) > 1 else "")


def _new_socket(members: Members, stack: contextlib.ExitStack) -> socket.socket:
    made = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    made.settimeout(min(members.timeout.total_seconds(), 1e6))
    return made


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


class _Server:
    """The first rank's side. Only its own user's processes that know the token get the segment."""

    def __init__(
        self,
        members: Members,
        ranks: list[int],
        layout: _C.SegmentLayout,
        stack: contextlib.ExitStack,
    ) -> None:
        self._members, self._ranks, self._layout, self._stack = members, ranks, layout, stack
        self._token = secrets.token_bytes(_TOKEN_BYTES)

    def listen(self) -> list[str] | None:
        """Makes the segment, and returns the socket's name and the token for the other ranks."""
        self._segment = _C.Segment(self._layout)
        if len(self._ranks) == 1:
            return None
        name = f"densecoll-{secrets.token_hex(8)}"
        self._listener = _new_socket(self._members, self._stack)
        self._listener.bind(f"\0{name}")
        self._listener.listen(len(self._ranks) + 128)
        return [name, self._token.hex()]

    def connect(self, address: list[str]) -> None:
        pass

    def segment(self) -> _C.Segment:
        """By now every peer has connected and sent its token, so nothing here has to wait."""
        unserved = len(self._ranks) - 1
        if unserved == 0:
            return self._segment
        self._listener.setblocking(False)
        with self._listener:  # Closing it releases the peers, whatever happens here.
            while unserved:
                with self._listener.accept()[0] as connection, contextlib.suppress(OSError):
                    token = connection.recv(_TOKEN_BYTES, socket.MSG_DONTWAIT)
                    if _is_own_user(connection) and secrets.compare_digest(token, self._token):
                        socket.send_fds(connection, [b"!"], [self._segment.descriptor])
                        unserved -= 1
        return self._segment


class _Client:
    """The other ranks' side."""

    def __init__(
        self,
        members: Members,
        ranks: list[int],
        layout: _C.SegmentLayout,
        stack: contextlib.ExitStack,
    ) -> None:
        self._members, self._ranks, self._layout, self._stack = members, ranks, layout, stack

    def listen(self) -> None:
        pass

    def connect(self, address: list[str]) -> None:
        name, token = address
        self._connection = _new_socket(self._members, self._stack)
        self._connection.connect(f"\0{name}")
        if not _is_own_user(self._connection):
            raise PermissionError(f"rank {self._ranks[0]} belongs to another user")
        self._connection.send(bytes.fromhex(token))

    def segment(self) -> _C.Segment:
        descriptors = socket.recv_fds(self._connection, 1, 1)[1]
        if not descriptors:
            raise OSError(f"the segment did not arrive from rank {self._ranks[0]}")
        try:
            return _C.Segment(self._layout, descriptors[0])
        finally:
            os.close(descriptors[0])
