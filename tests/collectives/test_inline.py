"""Calls of up to 64 KiB over a network, whose data travels and is reduced with the headers."""

import pytest
import torch
import torch.distributed as dist

from support import tensors
from support.pool import group_with

pytestmark = pytest.mark.pools("gloo", "mpi", "cluster", "cluster_mpi")

LIMIT = 64 << 10


def bits_of_sums(rank, size, dtype, reduce):
    group, found = group_with(reduce=reduce), []
    for count in 1, 1001, LIMIT // dtype.itemsize, LIMIT // dtype.itemsize + 1:
        parts = [tensors.operands((count,), dtype, r) for r in range(size)]
        dist.all_reduce(total := parts[rank].clone(), group=group)
        if reduce == "exact":
            tensors.assert_same_bytes(total, tensors.reduced(parts, "SUM"))
        else:  # A half type that was rounded at each step would be further off.
            exact = torch.stack(parts).double().sum(0)
            rounding = torch.finfo(dtype).eps / 2
            torch.testing.assert_close(total.double(), exact, rtol=rounding, atol=2e-6)
        found.append(total.view(torch.uint8).numpy().tobytes())
    return found


@pytest.mark.parametrize("reduce", ["auto", "exact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_all_ranks_get_the_same_bits_rounded_once(peers, dtype, reduce):
    first, *others = peers.run(bits_of_sums, dtype, reduce)
    assert all(bits == first for bits in others)


def call(name, rank, size, count):
    """The call on `count` float32, and the memory that it may write."""
    x, out = tensors.ramp(rank, count), torch.full((count * size,), -1.0)
    calls = {
        "all_reduce": lambda: dist.all_reduce(x),
        "half all_reduce": lambda: dist.all_reduce(x.view(torch.bfloat16)),
        "all_gather": lambda: tensors.all_gather_flat(out, x),
        "own broadcast": lambda: dist.broadcast(x, rank),
        "barrier": dist.barrier,
    }
    return calls[name], [x, out]


def disagrees(rank, size, usual, odd):
    for odd_rank in range(size):
        name, count = odd if rank == odd_rank else usual
        run, memory = call(name, rank, size, count)
        before = [each.clone() for each in memory]
        with pytest.raises(dist.DistBackendError, match=r"rank \d (passed|called)"):
            run()
        assert all(map(torch.equal, memory, before))
        dist.all_reduce(total := tensors.ramp(rank, 3000))
        assert torch.equal(total, tensors.ramp_sum(range(size), 3000))


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (("all_reduce", LIMIT // 4), ("all_reduce", 1)),
        (("all_reduce", 1), ("all_reduce", LIMIT // 4)),
        (("all_reduce", LIMIT // 4), ("all_reduce", LIMIT // 4 + 1)),
        (("half all_reduce", LIMIT // 4), ("all_gather", LIMIT // 16)),
        (("all_gather", 5), ("half all_reduce", LIMIT // 4)),
        (("barrier", 0), ("all_reduce", LIMIT // 4)),
        (("own broadcast", LIMIT // 4), ("own broadcast", LIMIT // 4)),  # More data than fits.
    ],
    ids=str,
)
def test_ranks_that_disagree_write_nothing_and_stay_in_step(peers, usual, odd):
    peers.run(disagrees, usual, odd)
