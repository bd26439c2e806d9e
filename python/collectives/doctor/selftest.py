"""The self-test of a transport: a few operations on a group, with every value checked."""

import functools
from dataclasses import dataclass

import torch
import torch.distributed as dist

from collectives import _settings
from collectives.doctor.outcomes import Cases, Operand, Outcome, data

_IMAGES = (2, 3, 9, 7)
_ACTIVATIONS = (2, 64, 28, 28)


@dataclass(frozen=True)
class _Place:
    rank: int
    size: int
    device: torch.device
    group: dist.ProcessGroup | None


def cases(device: torch.device, group: dist.ProcessGroup | None) -> Cases:
    """Each is collective. The group must hold all ranks, and None is the default group."""
    chosen = {
        "all_reduce": _all_reduce,
        "all_gather": _all_gather,
        "reduce_scatter": _reduce_scatter,
        "broadcast": _broadcast,
        "send/recv": _ring,
    }
    if device.type != "cpu":
        chosen |= {"async flat all_gather": _flat_all_gather, "reused memory": _reused_memory}
    place = _Place(dist.get_rank(), dist.get_world_size(), device, group)
    return {name: functools.partial(case, place) for name, case in chosen.items()}


def _all_reduce(at: _Place) -> Outcome:
    below = max(2048 // at.size, 2)  # float16 then holds each partial sum, in whatever order.
    parts = [data(peer, _IMAGES, torch.float16, below) for peer in range(at.size)]
    mine = Operand(parts[at.rank], "channels_last", at.device)
    dist.all_reduce(mine.tensor, group=at.group)
    return mine.against(torch.stack(parts).sum(0))


def _all_gather(at: _Place) -> Outcome:
    """The ranks' layouts differ, except under DENSECOLL_AGREE=assume."""
    odd_one = at.rank % 2 == 1 and _settings.resolve()["agree"] != "assume"
    parts = [data(peer, _IMAGES, torch.bfloat16) for peer in range(at.size)]
    mine = Operand(parts[at.rank], "contiguous" if odd_one else "channels_last", at.device)
    outputs = [Operand.output(part, "channels_last", at.device) for part in parts]
    dist.all_gather([output.tensor for output in outputs], mine.tensor, at.group)
    return sum(map(Operand.against, outputs, parts), Outcome())


def _reduce_scatter(at: _Place) -> Outcome:
    def part(sender: int, receiver: int) -> torch.Tensor:
        return data(sender * at.size + receiver, (1, 1, 5, 11), torch.float32)

    expected = torch.stack([part(peer, at.rank) for peer in range(at.size)]).sum(0)
    output = Operand.output(expected, "stepped", at.device)
    inputs = [part(at.rank, peer).to(at.device) for peer in range(at.size)]
    dist.reduce_scatter(output.tensor, inputs, group=at.group)
    return output.against(expected)


def _broadcast(at: _Place, count: int = 1 << 20, seed: int = 0) -> Outcome:
    """Large and contiguous, for which transports have paths of their own."""
    root = at.size - 1
    mine = Operand(data(seed + at.rank, (1, 1, 1, count), torch.int32), "contiguous", at.device)
    dist.broadcast(mine.tensor, root, at.group)
    return mine.against(data(seed + root, (1, 1, 1, count), torch.int32))


def _ring(at: _Place) -> Outcome:
    """Each rank sends a transposed matrix to the next."""
    before, after = (at.rank - 1) % at.size, (at.rank + 1) % at.size
    sent = Operand(data(at.rank, (1, 1, 6, 13), torch.int64), "transposed", at.device)
    expected = data(before, (1, 1, 6, 13), torch.int64)
    received = Operand.output(expected, "contiguous", at.device)
    batch = [
        dist.P2POp(dist.isend, sent.tensor, after, at.group),
        dist.P2POp(dist.irecv, received.tensor, before, at.group),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return received.against(expected)


def _flat_all_gather(at: _Place) -> Outcome:
    """Runs on the group's own stream, and not on the caller's."""
    parts = [data(peer, _ACTIVATIONS, torch.float16) for peer in range(at.size)]
    expected = torch.cat(parts)
    mine = Operand(parts[at.rank], "channels_last", at.device)
    output = Operand.output(expected, "channels_last", at.device)
    # torch 2.13 renamed the flat form, and the old name warns.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(output.tensor, mine.tensor, group=at.group, async_op=True).wait()
    return output.against(expected)


def _reused_memory(at: _Place) -> Outcome:
    """Finds a transport that remembers GPU memory by its address after that has been freed."""
    outcome = Outcome()
    for seed in (at.size, 2 * at.size):
        torch.cuda.empty_cache()
        # From 10 MiB on, torch gives a tensor a cudaMalloc of its own.
        outcome += _broadcast(at, count=3 << 20, seed=seed)
    return outcome
