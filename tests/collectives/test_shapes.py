"""The functions of `collectives`: shapes that differ by rank, and the layout of a result."""

import functools
import re

import pytest
import torch
import torch.distributed as dist

from collectives import all_gather, all_to_all, reduce_scatter
from support import models
from support.models import here
from support.pool import group_with
from support.tensors import ramp, ramp_sum


def raises_naming(size, call, odd, others):
    """The last rank passes `odd`, and the rest pass `others`."""
    rest = "rank 0" if size == 2 else f"ranks 0-{size - 2}"
    with pytest.raises(dist.DistBackendError) as caught:
        call()
    assert f"rank {size - 1} passed shape {odd}" in str(caught.value)
    assert f"{rest} passed shape {others}" in str(caught.value)


def check_in_step(rank, size, group=None):
    whole = all_gather(ramp(rank, 2, 3), 1, group=group)
    assert torch.equal(whole, torch.cat([ramp(r, 2, 3) for r in range(size)], 1))


def shapes_that_differ(rank, size):
    is_odd, group = rank == size - 1, group_with(workspace="3K")
    for odd, others, dim in [
        ([2, size, 4], [4, size, 2], 1),  # The input travels with the agreement.
        ([size, 30, 50], [size, 50, 30], 0),  # It does not, and torch's flat forms are called.
        ([size, 1, 8], [size, 8, 1], 0),  # The views in memory are the same.
        ([size, 6], [size, 6, 1], 0),
        ([size, 0, 4], [size, 0, 5], 0),
        ([size, 3], [size, 4], 0),  # The counts differ too.
        ([size, *[1] * 30, 2, 3], [size, *[1] * 30, 3, 2], 0),  # The words take several steps.
    ]:
        x = ramp(rank, *(odd if is_odd else others))
        for function, dims in [(all_gather, 1), (reduce_scatter, 1), (all_to_all, 2)]:
            call = functools.partial(function, x, *[dim] * dims, group=group)
            raises_naming(size, call, odd, others)

    x, shape = ramp(rank, size, size), [size, size]
    call = functools.partial(all_gather, x, int(is_odd), group=group)
    raises_naming(size, call, f"{shape} with dim 1", f"{shape} with dim 0")
    call = functools.partial(all_to_all, x, 0, int(is_odd), group=group)
    words = f"{shape} with split_dim 0 and concat_dim"
    raises_naming(size, call, f"{words} 1", f"{words} 0")

    x, sizes = ramp(rank, 2, 3, 2) if is_odd else ramp(rank, 1, 2, 3), [*[1] * (size - 1), 2]
    out = torch.zeros(size + 1, *x.shape[1:])
    call = functools.partial(all_gather, x, sizes=sizes, out=out, group=group)
    raises_naming(size, call, f"[2, 3, 2] with dim 0 and sizes {sizes}", [1, 2, 3])
    assert not out.any()
    check_in_step(rank, size, group)


@pytest.mark.pools("host", "staging", "agreeing")
def test_shapes_that_differ_are_named(peers):
    peers.run(shapes_that_differ)


def torchs_calls_compare_counts(rank, size):
    def shaped(values):
        return values.view(-1, 2, 3) if rank else values.view(-1, 3, 2)

    with pytest.raises(dist.DistBackendError, match="passed shape"):
        all_gather(shaped(ramp(rank, 6)))
    mine, everyone = shaped(ramp(rank, 6)), shaped(ramp(rank, 6 * size))
    gathered, exchanged = torch.empty_like(everyone), torch.empty_like(everyone)
    dist.all_gather(list(gathered.split(1)), mine)
    want = torch.cat([ramp(r, 6) for r in range(size)])
    assert torch.equal(gathered.flatten(), want)
    dist.all_to_all_single(exchanged, everyone)
    arriving = [ramp(r, size, 6)[rank] for r in range(size)]
    assert torch.equal(exchanged.flatten(), torch.cat(arriving))
    total = torch.empty_like(mine)
    dist.reduce_scatter(total, list(everyone.split(1)))
    assert torch.equal(total.flatten(), sum(arriving))
    # A rank that calls torch's function states no shape, and so matches any.
    if rank == 0:
        gathered = all_gather(mine)
    else:
        dist.all_gather(list(gathered.zero_().split(1)), mine)
    assert torch.equal(gathered.flatten(), want)


@pytest.mark.pools("shm")
def test_torchs_own_calls_take_any_shapes_of_one_count(peers):
    peers.run(torchs_calls_compare_counts)


@models.computing()
def differ_in_gradients_and_compiled_code(rank, size):
    odd, others = [size, 2, 4], [size, 4, 2]
    x = ramp(rank, *(odd if rank == size - 1 else others)).to(here())
    program = torch.compile(lambda x: all_to_all(x, 0, 1), backend="aot_eager", fullgraph=True)
    raises_naming(size, lambda: program(x), odd, others)
    # The forward calls match, and the ranks then differentiate different ones.
    inputs = [ramp(rank, *shape).to(here()).requires_grad_() for shape in (others, odd)]
    results = [reduce_scatter(each) for each in inputs]
    backward = results[rank == size - 1].sum().backward
    raises_naming(size, backward, [1, 2, 4], [1, 4, 2])
    check_in_step(rank, size)


@pytest.mark.models(usually="shm-2")
@pytest.mark.pools("host")
def test_gradients_and_compiled_code_compare_shapes(peers):
    peers.run(differ_in_gradients_and_compiled_code)


@models.computing()
def sizes_from_a_tensor(rank, size, backend):
    def program(x, whole, counts):
        sizes = counts.tolist()
        own = whole.narrow(1, 0, sizes[rank])
        gathered = all_gather(x, 1, sizes=sizes), all_gather(own, 1, sizes=sizes)
        return *gathered, reduce_scatter(whole, 1, sizes=sizes)

    def images(sender, channels):
        return ramp(sender, 2, channels, 3, 4).to(here(), memory_format=torch.channels_last)

    torch.compiler.reset()
    options = models.QUICK_INDUCTOR if backend == "inductor" else None
    compiled = torch.compile(program, backend=backend, fullgraph=True, options=options)
    sizes = [2 + r for r in range(size)]
    x, whole = images(rank, sizes[rank]), images(rank, sum(sizes))
    inputs = x.requires_grad_(), whole.requires_grad_()
    found = []
    for function in (program, compiled):
        results = function(*inputs, torch.tensor(sizes))
        loss = sum((each * ramp(rank, *each.shape).to(each)).sum() for each in results)
        found.append([*results, *torch.autograd.grad(loss, inputs)])
        assert all(each.is_contiguous(memory_format=torch.channels_last) for each in results)
    assert all(map(torch.equal, *found))
    total = ramp_sum(range(size), *whole.shape).split(sizes, 1)[rank]
    assert torch.equal(found[1][2].cpu(), total)

    # Only the last rank can tell that these are wrong, and only once the compiled code runs.
    wrong = torch.tensor([*sizes[:-1], sizes[-1] - 1])
    words = "but on that rank x has" if rank == size - 1 else f"rank {size - 1} passed bad arg"
    with pytest.raises((ValueError, dist.DistBackendError), match=words):
        compiled(*inputs, wrong)
    check_in_step(rank, size)


@pytest.mark.models(usually="shm-2")
@pytest.mark.pools("host")
def test_sizes_from_a_tensor_compile(peers):
    peers.run(sizes_from_a_tensor, "aot_eager")


@models.computing()
def sizes_from_the_peers(rank, size, backend):
    def program(x):
        counts = all_gather(torch.tensor([len(x)], device=x.device))
        return all_gather(x, sizes=counts.tolist())

    options = models.QUICK_INDUCTOR if backend == "inductor" else None
    compiled = torch.compile(program, backend=backend, fullgraph=True, options=options)
    # Only rank 0 has to compile again for the second, so tracing must make no call.
    for first in (3, 0):
        shards = [ramp(r, 2 + r if r else first, 5) for r in range(size)]
        assert torch.equal(compiled(shards[rank].to(here())).cpu(), torch.cat(shards))


@pytest.mark.models(usually="shm-2")
@pytest.mark.pools("host")
def test_sizes_may_be_gathered_in_the_same_graph(peers):
    peers.run(sizes_from_the_peers, "aot_eager")


def named_formats(rank, size):
    """Shards of N x C x 1 x 1, or with no elements, do not show which layout was meant."""
    sizes = [2 * r for r in range(size)]
    for form, dims in [
        (torch.channels_last, (1,)),
        (torch.channels_last_3d, (1, 1)),
        (torch.contiguous_format, (1,)),
    ]:
        shards = [ramp(r, 2, 3, sizes[r], *dims) for r in range(size)]
        whole = all_gather(shards[rank], 2, sizes=sizes, memory_format=form)
        assert torch.equal(whole, torch.cat(shards, 2))
        assert whole.stride() == torch.empty(whole.shape, memory_format=form).stride()
        x = ramp(rank, *dims, 5, 2 * size, 2).transpose(-1, -3)
        for result in (
            reduce_scatter(x, -2, memory_format=form),
            all_to_all(x, -2, -1, memory_format=form),
            reduce_scatter(x, -2, sizes=[0] * (size - 1) + [x.size(-2)], memory_format=form),
            all_gather(x[:, :0], -1, memory_format=form, async_op=True).wait(),
        ):
            assert result.is_contiguous(memory_format=form)

    x, out = ramp(rank, 2, 3), torch.zeros(2 * size, 3)
    for text, how in {
        "needs 4 dimensions, but x has 2": {"memory_format": torch.channels_last},
        "must be a torch.memory_format": {"memory_format": "channels_last"},
        "Leave memory_format unset": {"memory_format": torch.contiguous_format, "out": out},
    }.items():
        with pytest.raises((TypeError, ValueError), match=re.escape(text)):
            all_gather(x, **how)


@pytest.mark.pools("shm")
def test_memory_format_gives_all_ranks_one_layout(peers):
    peers.run(named_formats)
