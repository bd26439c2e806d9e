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
    is_first = members.rank == ranks[0]
    with contextlib.ExitStack() as stack:
        with members.attempt() as addresses:
            own = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            own.settimeout(min(members.timeout.total_seconds(), 1e6))
            if is_first:
                segment, name = _C.Segment(layout), f"\0densecoll-{secrets.token_hex(8)}"
                own.bind(name)
                own.listen(len(ranks) + 128)
                addresses[members.rank] = name, secrets.token_hex(_TOKEN_BYTES)
        name, token = addresses[ranks[0]]
        with members.attempt():
            if not is_first:
                own.connect(name)
                if not _is_own_user(own):
                    raise PermissionError(f"rank {ranks[0]} belongs to another user")
                own.send(token.encode())
        with members.attempt(), own:  # Closing the listener releases the peers, whatever happens.
            if is_first:
                _hand_out(own, token.encode(), segment, len(ranks) - 1)
            else:
                segment = _receive(own, layout, ranks[0])
            connection = _C.ShmConnection(segment, layout, ranks.index(members.rank), ranks)
    wanted, isa = getattr(_C.Reads, settings["shm_read"]), instruction_set(settings["isa"])
    try:
        reads = connection.connect(wanted, isa, members.timeout)
    except RuntimeError as error:
        raise members.error(str(error)) from None
    return Connected(connection, _READS[reads.name] if len(ranks) > 1 else "")


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def _hand_out(listener: socket.socket, token: bytes, segment: _C.Segment, peers: int) -> None:
    """Only processes of this user that know the token get the segment.

    By now every peer has connected and sent its token, so nothing here has to wait.
    """
    listener.setblocking(False)
    while peers:
        with listener.accept()[0] as peer, contextlib.suppress(OSError):
            theirs = peer.recv(len(token), socket.MSG_DONTWAIT)
            if _is_own_user(peer) and secrets.compare_digest(theirs, token):
                socket.send_fds(peer, [b"!"], [segment.descriptor])
                peers -= 1


def _receive(connection: socket.socket, layout: _C.SegmentLayout, sender: int) -> _C.Segment:
    descriptors = socket.recv_fds(connection, 1, 1)[1]
    if not descriptors:
        raise OSError(f"the segment did not arrive from rank {sender}")
    try:
        return _C.Segment(layout, descriptors[0])
    finally:
        os.close(descriptors[0])
