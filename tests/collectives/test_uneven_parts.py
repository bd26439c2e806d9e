"""Uneven parts in collectives.all_to_all, and sizes that the ranks find out themselves."""

import re
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from collectives import all_gather, all_to_all, reduce_scatter
from support import models, tensors
from support.models import here
from support.pool import group_with
from support.tensors import Scene, ramp


@dataclass(frozen=True)
class Case:
    shape: tuple
    split_dim: int
    concat_dim: int
    extents: tuple  # [sender][receiver]. Between two dimensions, only the first two rows count.
    asks: bool
    layouts: tuple

    def part(self, sender, receiver):
        shape = list(self.shape)
        if self.split_dim == self.concat_dim:
            shape[self.split_dim] = self.extents[sender][receiver]
        else:
            shape[self.split_dim] = self.extents[0][receiver]
            shape[self.concat_dim] = self.extents[-1][sender]
        return ramp(7 * sender + receiver, *shape)


@st.composite
def cases(draw, size):
    shape = draw(tensors.shapes(600)) or (1,)
    dim, layout = st.integers(0, len(shape) - 1), tensors.layouts(len(shape))
    return Case(
        shape,
        draw(dim),
        draw(dim),
        draw(st.tuples(*[st.tuples(*[st.integers(0, 5)] * size)] * size)),
        draw(st.booleans()),
        draw(st.tuples(*[layout] * (size + 1))),
    )


def run_case(rank, size, case):
    leaving = [case.part(rank, peer) for peer in range(size)]
    arriving = [case.part(peer, rank) for peer in range(size)]
    scene = Scene(torch.float32)
    all_to_all(
        scene.input(torch.cat(leaving, case.split_dim), case.layouts[rank]),
        case.split_dim,
        case.concat_dim,
        out=scene.output(torch.cat(arriving, case.concat_dim), case.layouts[-1]),
        split_sizes=[part.size(case.split_dim) for part in leaving],
        concat_sizes="auto" if case.asks else [part.size(case.concat_dim) for part in arriving],
        group=group_with(workspace="3K"),
    )
    scene.check()


@settings(max_examples=20)
@given(data=st.data())
def test_random_case(ranks, data):
    ranks.run(run_case, data.draw(cases(ranks.size)))


def unequal_parts_name_the_remedy(rank, size):
    x = ramp(rank, 2 * size + 1, 2 + rank)
    even = x[1:]
    for text, call in {
        'Pass split_sizes, or split_sizes="auto"': lambda: all_to_all(x, 0, 1),
        'Pass sizes, or sizes="auto"': lambda: reduce_scatter(x),
        'pass sizes="auto" to all_gather': lambda: all_gather(x, 1),
        'concat_sizes="auto" to all_to_all': lambda: all_to_all(even, 0, 1),
        'Pass concat_sizes="auto"': lambda: all_to_all(ramp(rank, size * (rank + 1)), 0, 0),
        "split_sizes add up to": lambda: all_to_all(x, 0, 1, split_sizes=[2] * size),
        f"concat_sizes[{rank}] is 9, but": lambda: all_to_all(even, 0, 1, concat_sizes=[9] * size),
        "sizes must be a sequence of ints or \"auto\", not 'all'": lambda: all_gather(
            x, sizes="all"
        ),
        "and split_sizes [": lambda: all_to_all(
            x[:, :2], 0, 1, split_sizes=[2 + (r == rank) for r in range(size)]
        ),
    }.items():
        with pytest.raises((TypeError, ValueError, dist.DistBackendError), match=re.escape(text)):
            call()
    # The peers of a rank with a bad argument are waiting for its size.
    with pytest.raises((IndexError, dist.DistBackendError), match=r"dim is 5|rank 0 passed bad"):
        all_gather(x, 1 if rank else 5, sizes="auto")
    want = torch.cat([ramp(r, 2 * size + 1, 2 + r) for r in range(size)], 1)
    assert torch.equal(all_gather(x, 1, sizes="auto"), want)


@pytest.mark.pools("shm", "agreeing")
def test_unequal_parts_name_the_remedy(peers):
    peers.run(unequal_parts_name_the_remedy)


@models.computing()
def gradients(rank, size, backend):
    def tokens_of(r, step):
        return ramp(r, 2, 3 + r + step, 2 * size + 1).double().to(here()).requires_grad_()

    def program(x):
        heads = all_to_all(x, 2, 1, split_sizes="auto", concat_sizes="auto")
        routed = all_to_all(x, 1, 1, split_sizes="auto", concat_sizes="auto")
        gathered = all_gather(x, 1, sizes="auto")
        return heads, routed, gathered, reduce_scatter(x[:, :3], 2, sizes="auto")

    def reference(xs, r):
        return (
            torch.cat([x.tensor_split(size, 2)[r] for x in xs], 1),
            torch.cat([x.tensor_split(size, 1)[r] for x in xs], 1),
            torch.cat(xs, 1),
            sum(x[:, :3] for x in xs).tensor_split(size, 2)[r],
        )

    def loss(results, r):
        return sum((each * ramp(r, *each.shape).to(each)).sum() for each in results)

    if backend:
        torch.compiler.reset()
        program = torch.compile(program, backend=backend, fullgraph=True, dynamic=True)
    for step in (0, 1):
        xs = [tokens_of(r, step) for r in range(size)]
        results = program(xs[rank])
        torch.testing.assert_close(results, reference(xs, rank))
        total = sum(loss(reference(xs, r), r) for r in range(size))
        got, want = (torch.autograd.grad(each, xs[rank]) for each in (loss(results, rank), total))
        torch.testing.assert_close(got, want)


@pytest.mark.models(usually="shm-2,mpich-3")
def test_gradients(ranks):
    ranks.run(gradients, None)


@pytest.mark.models(usually="shm-2")
def test_sizes_are_found_inside_one_graph(ranks):
    ranks.run(gradients, "aot_eager")
