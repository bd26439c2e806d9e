"""What a group uses, and what it has moved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from collectives._api._arguments import process_group
from collectives._torch import backends_of

if TYPE_CHECKING:
    from collectives._extension import _C


@dataclass(frozen=True)
class Route:
    """How a group moves the tensors of one kind of device. Bytes are this rank's, so far."""

    transport: str
    reason: str
    packed_bytes: int
    """Read from or written to tensors whose memory is not in wire order."""
    passed_through_bytes: int
    """Sent from or received into a tensor's own memory, with no copy in between."""
    staged_bytes: int
    """Put in this rank's workspace."""

    def __str__(self) -> str:
        return (
            f"{self.transport} ({self.reason}); bytes packed {self.packed_bytes}, "
            f"passed through {self.passed_through_bytes}, staged {self.staged_bytes}"
        )


@dataclass(frozen=True)
class Info:
    cpu: Route
    cuda: Route | None = None
    """None until the group has been passed a CUDA tensor."""
    hosts: tuple[tuple[int, ...], ...] = ()
    """The group's ranks on each host."""
    messages_between_hosts: int | None = None
    """Sent to other hosts by this rank's collectives. None unless the group has two levels."""
    bytes_between_hosts: int | None = None

    def __str__(self) -> str:
        lines = [f"cpu: {self.cpu}", *([f"cuda: {self.cuda}"] if self.cuda else [])]
        if len(self.hosts) > 1:
            lines.append(f"hosts: {hosts_in_words(self.hosts)}")
        if self.bytes_between_hosts is not None:
            lines[-1] += (
                f"; sent {self.bytes_between_hosts} bytes in {self.messages_between_hosts} messages"
            )
        return "\n".join(lines)


def hosts_in_words(hosts: Sequence[Sequence[int]]) -> str:
    """Such as "2 hosts of 1 to 3 ranks ([0], [1, 2, 3])"."""
    fewest, most = min(map(len, hosts)), max(map(len, hosts))
    ranks = f"{fewest} to {most} ranks" if fewest < most else f"{most} rank{'s' * (most > 1)}"
    shown = [f"[{', '.join(map(str, host[:8]))}{', ...' * (len(host) > 8)}]" for host in hosts[:4]]
    listed = ", ".join(shown) + ", ..." * (len(hosts) > 4)
    return f"{len(hosts)} host{'s' * (len(hosts) > 1)} of {ranks} ({listed})"


def info(group: dist.ProcessGroup | None = None) -> Info:
    """The transports of a densecoll group, or of the default group. It does not communicate."""
    backend = backend_of(process_group(group))
    gpu = backend.gpu_route()
    return Info(
        Route(*backend.cpu_route()),
        Route(*gpu) if gpu else None,
        tuple(map(tuple, backend.hosts())),
        *(backend.sent_to_other_hosts() or ()),
    )


def backend_of(group: dist.ProcessGroup, device: torch.device | None = None) -> "_C.Backend":
    """The group's densecoll backend for that device, or for any device."""
    from collectives._extension import _C

    backends = backends_of(group, device)
    for backend in backends:
        backend = getattr(backend, "wrapped_pg", backend)  # With TORCH_DISTRIBUTED_DEBUG=DETAIL.
        if isinstance(backend, _C.Backend):
            return backend
    found = f"the backend {backends[0].name()}" if backends else "no backend"
    where = f" for tensors on {device}" if device else ""
    raise ValueError(f"densecoll: group has {found}{where}, and not densecoll.")
