"""A few operations on the default group, with every value checked."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

import collectives
from collectives import _settings
from collectives.doctor.report import Finding, problem

_IMAGES = (2, 3, 9, 7)
_REMEDIES = {
    "cpu": "Try another DENSECOLL_CPU, and DENSECOLL_ISA=portable, to find the part at fault.",
    "cuda": "Try DENSECOLL_CUDA=host, and NCCL_DEBUG=INFO, to find the part at fault.",
}

Outcome = tuple[Tensor, Tensor]  # What came out, and what should have.


def findings(device: torch.device) -> Iterator[Finding]:
    """Collective. If an operation raises, its finding is the last."""
    topic, remedy = f"{device.type.upper()} self-test", _REMEDIES[device.type]
    passed = []
    for name, case in _CASES.items():
        try:
            result, expected = case(dist.get_rank(), dist.get_world_size(), device)
            wrong = int((result.cpu() != expected).sum())
        except RuntimeError as error:
            yield problem(topic, f"{name} failed: {error}", remedy)
            return
        if wrong:
            what = f"{name} got {wrong} of {expected.numel()} values wrong."
            yield problem(topic, what, f"{remedy} Please report this, with the lines above.")
        else:
            passed.append(name)
    if route := getattr(collectives.info(), device.type):
        yield Finding(f"{device.type.upper()} transport", f"{route.transport} ({route.reason})")
    if len(passed) == len(_CASES):
        yield Finding(topic, f"passed {', '.join(passed)}")


def _data(seed: int, shape: tuple[int, ...], dtype: torch.dtype, below: int = 256) -> Tensor:
    """Whole numbers that any rank can make again, and that bfloat16 holds exactly."""
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def _all_reduce(rank: int, size: int, device: torch.device) -> Outcome:
    below = max(2048 // size, 2)  # float16 then holds each partial sum, in whatever order.
    parts = [_data(peer, _IMAGES, torch.float16, below) for peer in range(size)]
    tensor = _channels_last(parts[rank].to(device))
    dist.all_reduce(tensor)
    return tensor, torch.stack(parts).sum(0)


def _all_gather(rank: int, size: int, device: torch.device) -> Outcome:
    """The ranks' layouts differ, unless the user has given their word that none do."""
    odd_one = rank % 2 == 1 and _settings.resolve()["agree"] != "assume"
    parts = [_data(peer, _IMAGES, torch.bfloat16) for peer in range(size)]
    mine = parts[rank].to(device)
    outputs = [_channels_last(torch.full_like(mine, -1)) for _ in parts]
    dist.all_gather(outputs, mine if odd_one else _channels_last(mine))
    return torch.stack(outputs), torch.stack(parts)


def _reduce_scatter(rank: int, size: int, device: torch.device) -> Outcome:
    """Into every other column. Those in between must stay as they are."""

    def part(sender: int, receiver: int) -> Tensor:
        return _data(sender * size + receiver, (5, 11), torch.float32)

    expected = torch.full((5, 22), -1.0)
    whole = expected.to(device, copy=True)
    dist.reduce_scatter(whole[:, ::2], [part(rank, peer).to(device) for peer in range(size)])
    expected[:, ::2] = torch.stack([part(peer, rank) for peer in range(size)]).sum(0)
    return whole, expected


def _broadcast(rank: int, size: int, device: torch.device) -> Outcome:
    """Large and contiguous, for which transports have paths of their own."""
    shape, root = (1 << 20,), size - 1
    tensor = _data(rank, shape, torch.int32).to(device)
    dist.broadcast(tensor, root)
    return tensor, _data(root, shape, torch.int32)


def _ring(rank: int, size: int, device: torch.device) -> Outcome:
    """Each rank sends a transposed matrix to the next."""
    before, after = (rank - 1) % size, (rank + 1) % size
    sent = _data(rank, (13, 6), torch.int64).to(device).t()
    received = torch.full((6, 13), -1, device=device)
    batch = [dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, received, before)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return received, _data(before, (13, 6), torch.int64).t()


_CASES: dict[str, Callable[[int, int, torch.device], Outcome]] = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "broadcast": _broadcast,
    "send/recv": _ring,
}
