"""Strided calls over a network, which pack their first chunk while the headers travel."""

import pytest
import torch
import torch.distributed as dist

import collectives
from support import tensors
from support.pool import eventually
from support.tensors import CONTIGUOUS, NARROWED, Scene, ramp, ramp_sum

pytestmark = pytest.mark.pools("gloo", "mpi", "cluster", "cluster_mpi")

SHAPE = 3, 5, 64, 97  # Too large to be inline.
OPERATIONS = ["all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter"]


def start(name, rank, size, layout, shape=SHAPE, fails=False):
    """The call's work, and its tensors."""
    scene, own, total = Scene(torch.float32), ramp(rank, *shape), ramp_sum(range(size), *shape)

    def output(result, before=-own):
        return scene.output(before if fails else result, layout, before)

    if name == "all_gather":
        parts = [output(ramp(peer, *shape)) for peer in range(size)]
        return dist.all_gather(parts, scene.input(own, layout), async_op=True), scene
    if name == "reduce_scatter":
        parts = [scene.input(own + peer, layout) for peer in range(size)]
        return dist.reduce_scatter(output(total + size * rank), parts, async_op=True), scene
    if name == "broadcast":
        return dist.broadcast(output(ramp(0, *shape), own), 0, async_op=True), scene
    if name == "reduce":
        root = size - 1
        return dist.reduce(output(total if rank == root else own, own), root, async_op=True), scene
    return dist.all_reduce(output(total, own), async_op=True), scene


def packed():
    return collectives.info().cpu.packed_bytes


def run(*call):
    """Returns the bytes that this rank has packed and unpacked."""
    before = packed()
    work, scene = start(*call)
    work.wait()
    scene.check()
    return packed() - before


def packs_before_the_others_come(rank, size, name):
    run(name, rank, size, NARROWED)  # The ranks are alike, whatever they were before.
    info = collectives.info()
    early = info.hosts[0] if len(info.hosts) > 1 else [0]
    # Within a host, a reduction starts with the ranks that send to the first.
    watcher = early[-1] if "reduce" in name else 0
    if rank not in early:
        dist.recv(torch.zeros(1), watcher)
    before = packed()
    work, scene = start(name, rank, size, NARROWED)
    if rank == watcher:
        eventually(lambda: packed() > before)
        for peer in set(range(size)) - set(early):
            dist.send(torch.zeros(1), peer)
    work.wait()
    scene.check()


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_rank_packs_while_it_waits_for_the_headers(peers, name):
    peers.run(packs_before_the_others_come, name)


def guesses_wrong_once(rank, size, name):
    run(name, rank, size, NARROWED)
    mixed = CONTIGUOUS if rank == size - 1 else NARROWED
    return [run(name, rank, size, mixed) for _ in range(3)]


@pytest.mark.parametrize("name", OPERATIONS)
def test_ranks_with_different_layouts_waste_one_guess(peers, name):
    first, second, third = map(sum, zip(*peers.run(guesses_wrong_once, name), strict=True))
    assert first > second == third


def disagrees(rank, size, name):
    for odd_rank in range(size):
        run(name, rank, size, NARROWED)
        shape = (4, *SHAPE[1:]) if rank == odd_rank else SHAPE
        work, scene = start(name, rank, size, NARROWED, shape, fails=True)
        with pytest.raises(dist.DistBackendError, match=r"rank \d passed"):
            work.wait()
        scene.check()
    dist.all_reduce(total := ramp(rank, *SHAPE))
    tensors.assert_same_bytes(total, ramp_sum(range(size), *SHAPE))


@pytest.mark.parametrize("name", OPERATIONS)
def test_ranks_that_disagree_write_nothing_on_a_guess(peers, name):
    peers.run(disagrees, name)
