"""Where the ranks' layouts differ, a block or a share travels in the order of its owner."""

import pytest
import torch

import collectives
from support.pool import group_with
from support.tensors import CHANNELS_LAST, CONTIGUOUS, NARROWED, Scene

pytestmark = pytest.mark.pools("host")


def values(seed, shape):
    return torch.randint(30, shape, generator=torch.Generator().manual_seed(seed)).float()


def any_batch(rank, size, image, workspace):
    """One image for each rank, several, uneven shares, and a batch that cannot be shared out."""
    group = group_with(workspace=workspace)
    layout, other = [(CHANNELS_LAST, CONTIGUOUS), (CONTIGUOUS, NARROWED)][rank % 2]
    for batch in size, 2 * size, 8 * size + 1, size + 1:
        scene, parts = Scene(torch.float32), [values(r, (batch, *image)) for r in range(size)]
        total = sum(parts)
        for wire in None, None, torch.bfloat16:  # The second call has a cached plan.
            x = scene.output(total, layout, before=parts[rank])
            collectives.all_reduce(x, out=x, group=group, wire_dtype=wire)
        x = scene.input(parts[rank], other)
        collectives.all_reduce(x, out=scene.output(total, layout), group=group)
        collectives.all_gather(x, out=scene.output(torch.cat(parts), layout), group=group)
        sizes = [len(part) for part in total.tensor_split(size)]
        out = scene.output(total.split(sizes)[rank], other)
        x = scene.input(parts[rank], layout)
        collectives.reduce_scatter(x, out=out, sizes=sizes, group=group)
        scene.check()


@pytest.mark.parametrize(("image", "workspace"), [((5, 61, 67), "16M"), ((70, 19, 21), "256K")])
def test_results(peers, image, workspace):
    peers.run(any_batch, image, workspace)


def tensors_packed(rank, size):
    layout = torch.contiguous_format if rank else torch.channels_last
    whole = torch.ones(4 * size, 8, 64, 64).contiguous(memory_format=layout)
    part, counts = whole[:4].clone(), []
    for call, x, out in [
        (collectives.all_gather, part, whole),
        (collectives.reduce_scatter, whole, part),
        (collectives.all_reduce, whole, whole),
    ]:
        before = collectives.info().cpu.packed_bytes
        call(x, out=out)
        counts.append((collectives.info().cpu.packed_bytes - before) / part.nbytes)
    return counts


@pytest.mark.pools("shm")
def test_a_rank_transposes_only_what_belongs_to_a_rank_of_another_layout(peers):
    others = peers.size - 1
    assert peers.run(tensors_packed) == [[others, others, 2 * others]] + [[1, 1, 2]] * others
