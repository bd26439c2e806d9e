"""Ring and Ulysses attention: their results, and the memory, work and copies that they promise."""

import contextlib
import functools
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import collectives
from support import dtensors, models
from support.dtensors import every_placement, noise, spread
from support.models import here
from test_dtensor_attention import (
    BATCH,
    FEATURES,
    HEADS,
    SEQUENCE,
    STRATEGIES,
    attention,
    compare,
    in_blocks_of,
    peak_memory,
    qkv,
    reference,
    trusting_sizes,
)

pytestmark = pytest.mark.models(usually="shm-2,gloo-4")
on_two_ranks = pytest.mark.models(usually="shm-2")
on_four_ranks = pytest.mark.models(usually="gloo-4", size=4)
both = pytest.mark.parametrize("strategy", ["ring", "ulysses"])


@functools.cache
def meshes():
    """Four ranks also make a line of three, whose middle rank is its own opposite."""
    if dist.get_world_size() != 4:
        return dtensors.meshes()
    slow = collectives.info().cpu.transport == "gloo"
    quick = (("densecoll", collectives.Options(cpu="shm")),) if slow else None
    three = DeviceMesh(here().type, [0, 1, 2], mesh_dim_names=("three",), backend_override=quick)
    return dtensors.meshes() + [three] * (three.get_coordinate() is not None)


def by_sequence(wholes, mesh):
    return [spread(x, mesh, [SEQUENCE] * mesh.ndim).requires_grad_() for x in wholes]


@models.computing()
def lengths_and_heads(rank, size, strategy):
    from torch.nn.attention.bias import causal_lower_right

    causal, grouped = {"is_causal": True}, {"is_causal": True, "enable_gqa": True}
    cases = [
        ({}, {"scale": 0.7}),
        ({"rows": 19, "keys": 19, "heads": (4, 4, 4)}, causal),
        ({"rows": 1, "keys": 1}, causal),
        ({"rows": 2, "keys": 5, "batch": 1, "heads": (1, 1, 1)}, {}),
        ({"rows": 13, "keys": 5}, causal),
        ({"rows": 5, "keys": 13}, causal),
        ({"rows": 5, "keys": 14}, {"attn_mask": causal_lower_right(5, 14)}),
        ({"rows": 14, "keys": 14, "features": (8, 3), "heads": (4, 2, 2)}, grouped),
        *(({"heads": h}, grouped) for h in [(8, 4, 4), (9, 3, 3), (5, 1, 1), (12, 3, 2)]),
    ]
    for mesh, (shapes, options) in itertools.product(meshes(), cases):
        for placed in every_placement(mesh, HEADS, SEQUENCE):
            if SEQUENCE in placed:
                with in_blocks_of(2):
                    got = compare(mesh, qkv(**shapes), [placed] * 3, strategy=strategy, **options)
                assert got.placements == dtensors.placements(placed)
                assert got.to_local().transpose(1, 2).is_contiguous()


@both
def test_uneven_and_empty_shards_and_groups_of_heads(ranks, strategy):
    ranks.run(lengths_and_heads, strategy)


@models.computing()
def placed_differently(rank, size, strategy):
    for mesh in dtensors.meshes():
        each = list(every_placement(mesh, BATCH, HEADS, SEQUENCE, FEATURES, "R", "sum"))
        triples = [
            (query, key, value)
            for query, key, value in itertools.product(each, repeat=3)
            if any(
                q == SEQUENCE and q in others for q, *others in zip(query, key, value, strict=True)
            )
        ]
        chosen = torch.randperm(len(triples), generator=torch.Generator().manual_seed(0))
        for index in chosen[:12].tolist():
            compare(mesh, qkv(rows=5), triples[index], is_causal=index % 2 == 0, strategy=strategy)
        for placed in [(HEADS, HEADS, HEADS), (SEQUENCE, "R", "R")]:
            with trusting_sizes():
                placements = [[p] * mesh.ndim for p in placed]
                compare(mesh, qkv(), placements, silent=True, strategy=strategy)


@both
def test_operands_with_different_placements(ranks, strategy):
    ranks.run(placed_differently, strategy)


@models.computing()
def masked(rank, size, strategy):
    mesh = dtensors.meshes()[-1]
    placed = [SEQUENCE] * mesh.ndim
    for shape, dim in [
        ((9, 6), "R"),
        ((9, 6), 0),
        ((9, 1), "R"),
        ((3, 1, 1, 6), 3),
        ((3, 1, 6), "R"),
        ((3, 3, 9, 6), SEQUENCE),
        ((3, 9, 6), 0),
    ]:
        bias = noise(*shape, seed=5)
        # Half is hidden, so that some rows see none of a rank's keys, and some none at all.
        for mask in (bias, bias > 0, bias.masked_fill(bias < 0, -math.inf)):
            placements = [placed] * 3 + [[dim] * mesh.ndim]
            with in_blocks_of(2):
                compare(mesh, [*qkv(rows=9, keys=6), mask], placements, strategy=strategy)
    # Such a row weighs all keys alike, and its log-sum-exp cannot say how many there are.
    lowest = noise(9, 6).index_fill(0, torch.tensor([4], device=here()), -1e300)
    with sdpa_kernel(SDPBackend.MATH):
        placements = [placed] * 3 + [["R"] * mesh.ndim]
        compare(mesh, [*qkv(rows=9, keys=6), lowest], placements, strategy=strategy)
    # The same with a fused kernel. transformers hides the padding on the left so.
    seen = (
        torch.ones(14, 14, device=here()).tril().bool().index_fill(1, torch.arange(5).to(here()), 0)
    )
    for dtype, least in itertools.product((torch.float32, torch.bfloat16), (None, -1e9)):
        wholes = qkv(rows=14, keys=14, dtype=dtype)
        mask = torch.zeros_like(seen, dtype=dtype).masked_fill(
            ~seen, least or torch.finfo(dtype).min
        )
        whole_mask = spread(mask, mesh, ["R"] * mesh.ndim)
        got = attention(*by_sequence(wholes, mesh), whole_mask, strategy=strategy).full_tensor()
        tolerance = 100 * torch.finfo(dtype).eps if dtype == torch.float32 else 0.03
        torch.testing.assert_close(got, reference(*wholes, mask), atol=tolerance, rtol=0)


@both
def test_masks(ranks, strategy):
    ranks.run(masked, strategy)


@models.computing()
def cut_otherwise(rank, size, strategy):
    """The first and last ranks have other sizes than Shard gives, and those between do not."""
    from torch.distributed.tensor import DTensor

    mesh, whole = dtensors.meshes()[0], noise(1, size, 3 * size, 8)
    local = whole.split([2, *[3] * (size - 2), 4], 2)[rank]
    x = DTensor.from_local(
        local, mesh, dtensors.placements([SEQUENCE]), shape=whole.shape, stride=whole.stride()
    )
    for keys in (x, spread(whole, mesh, ["R"])):
        expected = "query has a shard of shape" if rank in (0, size - 1) else "a peer's shard"
        with pytest.raises(ValueError, match=expected):
            attention(x, keys, keys, is_causal=True, strategy=strategy)


@on_four_ranks
@pytest.mark.pools("host")
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_all_ranks_refuse_shards_of_other_sizes(ranks, strategy):
    ranks.run(cut_otherwise, strategy)


@models.computing()
def beside_a_pending_message(rank, size):
    mesh, arrived = dtensors.meshes()[0], torch.zeros(3, 3, 2, 8, dtype=torch.float64)
    pending = dist.irecv(arrived, 1 - rank, mesh.get_group())
    compare(mesh, qkv(rows=8, keys=8), [[SEQUENCE]] * 3, strategy="ring")
    dist.send(torch.full_like(arrived, 7), 1 - rank, mesh.get_group())
    pending.wait()
    return arrived.unique().tolist()


@pytest.mark.models(usually="shm-2", size=2)
@pytest.mark.pools("host")
def test_ring_leaves_the_programs_messages_alone(ranks):
    assert ranks.run(beside_a_pending_message) == [[7], [7]]


@models.computing()
def summed_in_float32(rank, size):
    """Each rank's part of the gradient of a value is 256 or 1. In bfloat16, 256 + 1 is 256."""
    query, key, value = by_sequence(
        torch.zeros(3, 1, 1, size, 8, dtype=torch.bfloat16, device=here()), meshes()[0]
    )
    gradient = torch.full_like(value.to_local(), size * (256 if rank == 0 else 1))
    attention(query, key, value, strategy="ring").to_local().backward(gradient)
    want = torch.tensor(256.0 + size - 1).to(torch.bfloat16)
    assert value.grad.to_local().unique().tolist() == [want]


@on_four_ranks
def test_ring_rounds_a_gradient_once(ranks):
    ranks.run(summed_in_float32)


@models.computing()
def peaks_by_ranks(rank, size, strategies=STRATEGIES):
    """In shards, which have the same size however many ranks there are."""
    rows, found = 128, {}
    for mesh, strategy, causal in itertools.product(meshes(), strategies, (False, True)):
        length = rows * mesh.size()
        shards = by_sequence(qkv(4, (8, 8, 8), length, length, (16, 16), torch.float32), mesh)
        call = functools.partial(attention, *shards, is_causal=causal, strategy=strategy)

        def step(call=call, shards=shards):
            result = call()
            torch.autograd.grad(result, shards, result.detach())

        # The profiler misses a message's release if the backend's thread lets go of it last.
        tries = range(2 if strategy == "ring" else 1)
        peaks = [min(peak_memory(action) for _ in tries) for action in (call, step)]
        found[strategy, causal, tuple(mesh.shape)] = [
            x / shards[0].to_local().nbytes for x in peaks
        ]
    return found


@on_four_ranks
def test_ring_memory_does_not_grow_with_the_ranks(ranks):
    peaks = ranks.run(peaks_by_ranks, ["ring", "gather"])[0]
    for causal, with_backward in itertools.product((False, True), repeat=2):
        ring, gather = (
            [peaks[strategy, causal, shape][with_backward] for shape in [(3,), (4,), (2, 2)]]
            for strategy in ("ring", "gather")
        )
        assert max(ring) < ring[0] + 0.1 and max(ring) < (13 if with_backward else 6)
        assert gather[1] > gather[0] + 1.9  # One more key and value: the measure can see that.


@contextlib.contextmanager
def recording():
    """Yields what the ring does, in order: "post", "wait", or a tile's number of scores."""
    from collectives.dtensor._attention_kernels import Fused, Unfused

    events, post = [], dist.batch_isend_irecv

    def posting(messages):
        def wait():
            events.append("wait")
            for work in works:
                work.wait()

        events.append("post")
        works = post(messages)
        return [mock.Mock(wait=wait)]

    def counting(method):
        def counted(tile, *rest):
            rows, keys = tile.query.size(2), tile.key.size(2)
            events.append(rows * (keys + 1) // 2 if tile.causal else rows * keys)
            return method(tile, *rest)

        return counted

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(dist, "batch_isend_irecv", posting))
        for kind, name in itertools.product((Fused, Unfused), ("forward", "backward")):
            stack.enter_context(mock.patch.object(kind, name, counting(getattr(kind, name))))
        yield events


def steps_of(events):
    """For each run of tiles, its scores and how many transfers are under way beside it."""
    steps, pending = [], 0
    for computing, run in itertools.groupby(events, lambda event: isinstance(event, int)):
        if computing:
            steps.append((sum(run), pending))
        else:
            pending += sum(1 if event == "post" else -1 for event in run)
    return steps


@models.computing()
def causal_steps(rank, size):
    for mesh in meshes():
        size, rows = mesh.size(), 8
        wholes = qkv(1, (1, 1, 1), rows * size, rows * size, dtype=torch.float32)
        with recording() as forward:
            result = attention(*by_sequence(wholes, mesh), is_causal=True, strategy="ring")
        with recording() as backward:
            result.sum().backward()
        forward, backward = steps_of(forward), steps_of(backward)
        # In each of two laps, a rank has half of every shard's keys, and sees half of those scores.
        scores = [count for count, _ in forward]
        assert scores[0] + scores[size] == rows * (rows + 1) // 2
        assert scores[1:size] == scores[size + 1 :] == [rows * rows // 4] * (size - 1)
        assert [count for count, _ in backward] == scores
        assert [pending for _, pending in forward] == ([1] * (size - 1) + [0]) * 2
        assert [pending for _, pending in backward] == [1, *[2] * (size - 2), 1] * 2


def test_ring_balances_causal_work_and_overlaps_it_with_transfers(peers):
    peers.run(causal_steps)


@models.computing()
def short_documents(rank, size):
    for mesh in meshes():
        length = 5 * mesh.size()
        wholes, placed = qkv(rows=length, keys=length), [[SEQUENCE] * mesh.ndim] * 3
        options = {"is_causal": True, "strategy": "ring"}
        for longest in (5, 7):
            documents = (torch.arange(length) + 1) // longest
            with in_blocks_of(4), recording() as events:
                compare(mesh, wholes, placed, documents=documents, **options)
            if mesh.ndim == 1:
                # In each of two laps: the keys in either pass, and their sums going and returning.
                hops = 1 if longest == 5 else mesh.size() - 1
                swaps = 7 * (longest == 7 and 2 * mesh.get_local_rank() + 1 != mesh.size())
                assert events.count("post") == 2 * (3 * hops + 1) + swaps


def test_ring_passes_short_documents_only_to_the_next_rank(peers):
    peers.run(short_documents)


class Allocations(TorchDispatchMode):
    """Lists the operators that return new memory."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented
        result = operator(*arguments, **(options or {}))
        first = result[0] if isinstance(result, tuple) else result
        if isinstance(first, torch.Tensor) and not first.is_meta and not operator.is_view:
            self.names.append(operator.name())
        return result


@models.computing()
def without_copies(rank, size):
    mesh = meshes()[0]
    for heads, transposed in itertools.product((size, 2 * size + 1), (False, True)):
        wholes = qkv(2, (heads,) * 3, 4 * size + 3, 4 * size + 3, dtype=torch.float32)
        shards = by_sequence([x if transposed else x.contiguous() for x in wholes], mesh)
        gradient = shards[0].detach()
        with trusting_sizes(), Allocations() as seen:
            result = attention(*shards, is_causal=True, strategy="ulysses")
            torch.autograd.grad(result, shards, gradient)
        exchanges = [name for name in seen.names if name.startswith("densecoll::all_to_all")]
        kernels = [name for name in seen.names if "scaled_dot_product" in name]
        assert (len(exchanges), len(kernels), len(seen.names)) == (8, 2, 10), seen.names


@on_two_ranks
@pytest.mark.real_gpu
def test_ulysses_makes_no_copy(ranks):
    ranks.run(without_copies)


@models.computing()
def differentiated_twice(rank, size):
    shards = by_sequence(qkv(), meshes()[0])
    result = attention(*shards, strategy="ring")
    (gradient,) = torch.autograd.grad(result, shards[0], result.detach(), create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.to_local().sum().backward()


@on_two_ranks
def test_ring_refuses_a_second_derivative(ranks):
    ranks.run(differentiated_twice)


@models.computing()
def compiled(rank, size, strategy):
    """With an identity for the values, the result is the weights, so it shows what was dropped."""
    mesh, length = dtensors.meshes()[-1], 7
    query, key, _ = qkv(2, (3, 1, 1), length, length, (length, length), torch.float32)
    wholes = [
        query,
        key,
        torch.eye(length, device=here()).repeat(2, 1, 1, 1),
        noise(length).float(),
    ]

    documents = torch.tensor([0] * 5 + [1] * 2)
    common = {"enable_gqa": True, "strategy": strategy}

    def block(query, key, value, bias):
        return (
            attention(query, key, value, is_causal=True, **common),
            attention(query, key, value, bias, 0.5, documents=documents, **common),
        )

    def both_ways(query, *rest):
        def recomputed(query, *rest):
            causal, dropped = block(query.sin(), *rest)
            return causal.cos(), dropped

        return *block(query, *rest), *checkpoint(recomputed, query, *rest, use_reentrant=False)

    torch.compiler.reset()
    function = torch.compile(both_ways, backend="aot_eager", fullgraph=True)
    shards = by_sequence(wholes[:3], mesh)
    shards.append(spread(wholes[3], mesh, ["R"] * mesh.ndim).requires_grad_())
    got = function(*shards)
    leaves, want = [x.clone().requires_grad_() for x in wholes], []
    for query, after, dropped in [
        (leaves[0], torch.clone, got[1]),
        (leaves[0].sin(), torch.cos, got[3]),
    ]:
        weights = reference(query, leaves[1], wholes[2], leaves[3], documents=documents, **common)
        kept = dropped.detach().full_tensor() != 0
        assert 0.3 < kept[weights != 0].float().mean() < 0.7
        causal = reference(query, *leaves[1:3], is_causal=True, **common)
        want += [after(causal), (weights * kept * 2) @ leaves[2]]
    got, want = (
        [*results, *torch.autograd.grad(results, inputs, [x.detach() for x in results])]
        for results, inputs in [(got, shards), (want, leaves)]
    )
    torch.testing.assert_close([x.full_tensor() for x in got], want, atol=1e-4, rtol=1e-4)


@on_two_ranks
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_compiles_to_one_graph_in_and_out_of_a_checkpoint(ranks, strategy):
    ranks.run(compiled, strategy)


@models.computing()
def compiled_unevenly(rank, size, backend, strategies):
    """The last rank has no rows, or no heads, so the ranks compile different graphs."""
    from torch.nn.attention.bias import causal_lower_right

    def block(bias, *operands):
        first, *rest = (attention(*operands, bias, strategy=strategy) for strategy in strategies)
        return sum(rest, first)

    wholes = [x.requires_grad_() for x in qkv(heads=(1, 1, 1), rows=1, keys=5)]
    shards, bias = by_sequence(wholes, dtensors.meshes()[0]), causal_lower_right(1, 5)
    torch.compiler.reset()
    options = models.QUICK_INDUCTOR if backend == "inductor" else None
    function = torch.compile(block, backend=backend, fullgraph=True, options=options)
    got, want = function(bias, *shards), len(strategies) * reference(*wholes)
    got, want = (
        [result, *torch.autograd.grad(result, inputs, result.detach())]
        for result, inputs in [(got, shards), (want, wholes)]
    )
    torch.testing.assert_close([x.full_tensor() for x in got], want)


@on_two_ranks
# Inductor has no kernel to build for a ring, and each would take seconds.
@pytest.mark.parametrize(
    ("backend", "strategies"),
    [("aot_eager", STRATEGIES), pytest.param("inductor", ["ring"], marks=pytest.mark.real_gpu)],
)
def test_compiles_with_empty_shards(ranks, backend, strategies):
    ranks.run(compiled_unevenly, backend, strategies)
