"""What a group uses, and what it has moved."""

from dataclasses import dataclass

import torch
import torch.distributed as dist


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

    def __str__(self) -> str:
        return f"cpu: {self.cpu}" + (f"\ncuda: {self.cuda}" if self.cuda else "")


def info(group: dist.ProcessGroup | None = None) -> Info:
    """The transports of a densecoll group, or of the default group. It does not communicate."""
    from collectives._extension import _C

    if group is None:
        group = dist.distributed_c10d._get_default_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"densecoll: group must be a process group that this rank belongs to, not {group!r}."
        )
    for device in group._device_types:
        backend = group._get_backend(torch.device(device))
        backend = getattr(backend, "wrapped_pg", backend)  # With TORCH_DISTRIBUTED_DEBUG=DETAIL.
        if isinstance(backend, _C.Backend):
            gpu = backend.gpu_route()
            return Info(Route(*backend.cpu_route()), Route(*gpu) if gpu else None)
    raise ValueError(f"densecoll: group has the backend {group.name()}, and not densecoll.")
