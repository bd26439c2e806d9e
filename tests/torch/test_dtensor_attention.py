"""collectives.dtensor's attention, beside torch's on whole tensors."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import collectives
from support import device, dtensors, models
from support.dtensors import every_placement, noise, spread
from support.models import here

pytestmark = pytest.mark.models(usually="shm-2,gloo-4")
on_two_ranks = pytest.mark.models(usually="shm-2")
STRATEGIES = ["gather", "ring", "ulysses"]
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
BATCH, HEADS, SEQUENCE, FEATURES = range(4)


def attention(*arguments, **options):
    return collectives.dtensor.scaled_dot_product_attention(*arguments, **options)


def reference(query, key, value, attn_mask=None, *rest, strategy=None, documents=None, **options):
    """torch's attention, with one square mask where it would not take the arguments."""
    if documents is not None or (options.get("is_causal") and attn_mask is not None):
        seen = torch.ones(query.size(-2), key.size(-2), dtype=torch.bool, device=here())
        seen = seen.tril() if options.pop("is_causal", False) else seen
        if documents is not None:
            seen = seen & (documents[..., None, :, None] == documents[..., None, None, :]).to(
                here()
            )
        floating = attn_mask is not None and attn_mask.is_floating_point()
        mask = seen if attn_mask is None else attn_mask
        attn_mask = mask.where(seen, -math.inf) if floating else mask & seen
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, *rest, **options)


def compare(mesh, wholes, placed, **options):
    operands = list(zip(wholes, placed, strict=True))
    return dtensors.compare("scaled_dot_product_attention", reference, mesh, operands, **options)


def trusting_sizes():
    """Leaves out the one byte by which ranks check their shards, to show that no data moves."""
    return mock.patch("collectives.dtensor._attention_arguments.check_sizes")


def qkv(batch=3, heads=(3, 3, 3), rows=7, keys=7, features=(8, 8), dtype=torch.float64):
    """Transposed, as a model's projections leave them."""
    shapes = zip((rows, keys, keys), heads, (features[0], *features), strict=True)
    return [
        noise(batch, *shape, seed=seed, dtype=dtype).transpose(1, 2)
        for seed, shape in enumerate(shapes)
    ]


def in_blocks_of(rows):
    limits = "collectives.dtensor._tiles.BLOCK_LIMITS"
    return mock.patch.dict(limits, {here().type: (rows, 1 << 20)})


@models.computing()
def sharded_alike(rank, size):
    cases = [
        ({}, {"scale": 0.7}),
        ({"rows": 11, "keys": 11}, {"is_causal": True}),
        ({"batch": 1, "heads": (1, 1, 1), "rows": 1, "keys": 3}, {}),  # Empty shards.
        ({"rows": 11, "keys": 7}, {"is_causal": True}),
        ({"rows": 3, "keys": 9}, {"is_causal": True}),
        ({"features": (8, 3)}, {"is_causal": True}),  # No fused kernel on the CPU.
    ]
    for mesh, (shapes, options) in itertools.product(dtensors.meshes(), cases):
        for placed in every_placement(mesh, BATCH, HEADS, SEQUENCE, "R"):
            silent = SEQUENCE not in placed
            with in_blocks_of(2):
                got = compare(mesh, qkv(**shapes), [placed] * 3, silent=silent, **options)
            assert got.placements == dtensors.placements(placed)
            assert got.transpose(1, 2).is_contiguous()
            assert got.to_local().transpose(1, 2).is_contiguous()


def test_by_batch_heads_and_sequence(ranks):
    ranks.run(sharded_alike)


@models.computing()
def sharded_differently(rank, size):
    choices = (BATCH, HEADS, SEQUENCE, FEATURES, "R", "sum")
    for mesh in dtensors.meshes():
        each = list(every_placement(mesh, *choices))
        triples = list(itertools.product(each, repeat=3))
        chosen = torch.randperm(len(triples), generator=torch.Generator().manual_seed(0))
        for index in chosen[:40].tolist():
            compare(mesh, qkv(rows=5), triples[index], is_causal=index % 2 == 0)
        for partial in ("avg", "max"):
            compare(mesh, qkv(), [[p] * mesh.ndim for p in (SEQUENCE, partial, partial)])

        query, key, value = (
            spread(whole, mesh, [p] * mesh.ndim).requires_grad_()
            for whole, p in zip(qkv(), (SEQUENCE, "R", SEQUENCE), strict=True)
        )
        result = attention(query, key, value)
        gradients = torch.autograd.grad(result, (key, value), result.detach())
        assert gradients[0].placements == dtensors.placements(["sum"] * mesh.ndim)
        assert gradients[1].placements == value.placements


def test_operands_with_different_placements(ranks):
    ranks.run(sharded_differently)


@models.computing()
def grouped(rank, size):
    for mesh in dtensors.meshes():
        even = (2 * size, size, size)
        for heads in [even, (8, 2, 2), (6, 3, 3), (9, 3, 3), (5, 1, 1), (12, 3, 2)]:
            options = {"enable_gqa": True, "is_causal": True}
            for placed in every_placement(mesh, HEADS, SEQUENCE):
                silent = SEQUENCE not in placed if heads == even else None
                compare(mesh, qkv(heads=heads), [placed] * 3, silent=silent, **options)
            placed = [[p] * mesh.ndim for p in (HEADS, "R", "R")]
            with trusting_sizes():
                compare(mesh, qkv(heads=heads), placed, silent=True, **options)


def test_groups_of_heads_that_may_not_divide_among_ranks(ranks):
    ranks.run(grouped)


@models.computing()
def other_shapes(rank, size, strategy):
    mesh = dtensors.meshes()[-1]
    for shapes in [
        [(5, 4), (6, 4), (6, 2)],
        [(3, 5, 4), (3, 6, 4), (3, 6, 4)],
        [(2, 3, 2, 5, 4), (2, 1, 2, 6, 4), (3, 1, 6, 4), (3, 1, 5, 6)],
        [(1, 1, 5, 4), (3, 2, 6, 4), (3, 2, 6, 4)],
        [(5, 4), (3, 2, 6, 4), (3, 2, 6, 4)],
        [(2, 2, 5, 4), (2, 2, 0, 4), (2, 2, 0, 4)],
    ]:
        wholes = [noise(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        wholes[1] = wholes[1].mT.contiguous().mT
        for dim in (0, -2):
            with in_blocks_of(1):
                compare(mesh, wholes, [[dim] * mesh.ndim] * len(wholes), strategy=strategy)


@every_strategy
def test_broadcasting_and_other_numbers_of_dimensions(ranks, strategy):
    ranks.run(other_shapes, strategy)


@models.computing()
def masked(rank, size):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    mesh = dtensors.meshes()[-1]
    for dim in (BATCH, HEADS, SEQUENCE):
        placed, replicated = [dim] * mesh.ndim, ["R"] * mesh.ndim
        for shape, mask_placed in [
            ((9, 6), replicated),
            ((6,), [0] * mesh.ndim),
            ((3, 1, 1, 6), placed),
            ((3, 3, 9, 6), placed),
            ((3, 9, 6), [0] * mesh.ndim),
            ((9, 6), [1] * mesh.ndim),
        ]:
            bias = noise(*shape, seed=5)
            for mask in (bias, bias > -0.5):
                with in_blocks_of(2):
                    compare(mesh, [*qkv(rows=9, keys=6), mask], [placed] * 3 + [mask_placed])
        for bias in (causal_lower_right(5, 9), causal_upper_left(5, 9)):
            compare(mesh, qkv(rows=5, keys=9), [placed] * 3, attn_mask=bias)


def test_masks(ranks):
    ranks.run(masked)


@models.computing()
def packed(rank, size, strategy):
    # Documents that span ranks, that have one position, and that come in two parts.
    documents = torch.tensor([[0] * 8 + [1, 2, 2], [5] * 3 + [4] * 5 + [5] * 3, [7] * 11])
    keys = (torch.arange(11) >= torch.tensor([[0], [4], [11]]))[:, None, None].to(here())
    causal = {"is_causal": True}
    cases = [
        (None, {"documents": documents, **causal}),
        (None, {"documents": documents[1]}),
        (None, {"documents": documents[0], **causal}),
        (None, {"documents": documents[:1]}),
        (None, {"documents": documents, "attn_mask": keys, **causal}),
        (None, {"attn_mask": keys, **causal}),
        (None, {"attn_mask": noise(11, 11) > 0, **causal}),
        (noise(3, 4, 1, 11), {"documents": documents, **causal}),
        (noise(11, 11), causal),
    ]
    mesh, wholes = dtensors.meshes()[-1], qkv(heads=(4, 2, 2), rows=11, keys=11)
    options = {"strategy": strategy, "enable_gqa": True}
    for placed in [[SEQUENCE] * mesh.ndim, [BATCH, SEQUENCE][: mesh.ndim]]:
        for bias, masks in cases:
            operands = wholes if bias is None else [*wholes, bias]
            placements = [placed] * 3 + [["R"] * mesh.ndim] * (bias is not None)
            with in_blocks_of(8):
                compare(mesh, operands, placements, **masks, **options)

    # The last rank has no positions, and under the ring's zigzag it is given some.
    mesh, length = dtensors.meshes()[0], (size - 1) ** 2
    short = {"documents": documents[:, :length], "attn_mask": keys[..., :length], **causal}
    compare(mesh, qkv(rows=length, keys=length), [[SEQUENCE]] * 3, **short, **options)

    # Documents may be sharded, and a plain mask gets its whole gradient.
    shards = [spread(x, mesh, [SEQUENCE]) for x in wholes]
    biases = [noise(11).requires_grad_() for _ in range(2)]
    got = attention(
        *shards, biases[0], documents=spread(documents.to(here()), mesh, [1]), **options
    )
    want = reference(*wholes, biases[1], documents=documents, **options)
    for result in (got, want):
        result.backward(result.detach())
    torch.testing.assert_close([got.full_tensor(), biases[0].grad], [want, biases[1].grad])


@every_strategy
def test_documents_plain_masks_and_masks_with_is_causal(ranks, strategy):
    ranks.run(packed, strategy)


@models.computing()
def in_lower_precision(rank, size, strategy):
    """A GPU has fused kernels only for these."""
    mesh = dtensors.meshes()[0]
    for dtype, tolerance in [(torch.float32, 1e-4), (torch.float16, 1e-2), (torch.bfloat16, 6e-2)]:
        for dim, rows in [(HEADS, 20), (SEQUENCE, 20), (SEQUENCE, 27)]:
            wholes = qkv(heads=(4, 2, 2), rows=rows, keys=20, dtype=dtype)
            options = {"is_causal": True, "enable_gqa": True, "tolerance": tolerance}
            if (dim, rows) == (SEQUENCE, 20):
                options["documents"] = torch.tensor([0] * 13 + [1] * 7)
            with in_blocks_of(4):
                compare(mesh, wholes, [[dim]] * 3, strategy=strategy, **options)
    with torch.autocast(here().type, torch.bfloat16), in_blocks_of(2):
        wholes = qkv(dtype=torch.float32)
        options = {"is_causal": True, "tolerance": 6e-2, "strategy": strategy}
        got = compare(mesh, wholes, [[SEQUENCE]] * 3, **options)
    assert got.dtype == torch.bfloat16


@on_two_ranks
@every_strategy
def test_half_types_and_autocast(ranks, strategy):
    ranks.run(in_lower_precision, strategy)


@models.computing()
def dropping(rank, size, strategy):
    mesh, length = dtensors.meshes()[-1], 16
    query, key, _ = qkv(4, (4, 4, 4), length, length, (length, length), torch.float32)
    # With these values, the result is the matrix of weights.
    value = torch.eye(length, device=here()).repeat(4, 4, 1, 1)
    weights = reference(query, key, value)
    gradient = noise(*weights.shape, dtype=torch.float32)

    def drop(*operands):
        return attention(*operands, dropout_p=0.25, strategy=strategy)

    def recomputed(*operands):
        return checkpoint(drop, *operands, use_reentrant=False)

    cases = [(drop, placed) for placed in every_placement(mesh, HEADS, SEQUENCE, "R")]
    for function, placed in [*cases, (recomputed, [SEQUENCE] * mesh.ndim)]:
        # Replicas must agree though their seeds differ, and shards differ though theirs agree.
        torch.manual_seed(rank if "R" in placed else 0)
        shards = [spread(x, mesh, placed).requires_grad_() for x in (query, key, value)]
        with in_blocks_of(3):
            result, again = function(*shards), function(*shards)
            result.backward(spread(gradient, mesh, placed))
        kept = result.detach().full_tensor() != 0
        assert 0.7 < kept.float().mean() < 0.8
        assert not torch.equal(again.detach().full_tensor() != 0, kept)
        for dim in (HEADS, SEQUENCE):
            assert not any(torch.equal(*pair) for pair in itertools.pairwise(kept.chunk(2, dim)))
        every = collectives.all_gather(kept[None], group=dtensors.meshes()[0])
        assert (every == kept).all()

        wholes = [x.clone().requires_grad_() for x in (query, key, value)]
        want = (reference(*wholes[:2], value) * kept / 0.75) @ wholes[2]
        want.backward(gradient)
        got = [result.detach(), *(shard.grad for shard in shards)]
        for found, wanted in zip(got, [want, *(x.grad for x in wholes)], strict=True):
            torch.testing.assert_close(found.full_tensor(), wanted, atol=1e-4, rtol=1e-4)


@every_strategy
def test_dropout_is_shared_by_replicas_and_repeated_in_backward(ranks, strategy):
    ranks.run(dropping, strategy)


@models.computing()
def checkpointed(rank, size, strategy):
    wholes = [x.requires_grad_() for x in qkv(heads=(1, 1, 1), rows=1)]
    shards = [spread(x, dtensors.meshes()[0], [SEQUENCE]).requires_grad_() for x in wholes]
    recomputed = checkpoint(attention, *shards, use_reentrant=False, strategy=strategy)
    for result in (reference(*wholes), recomputed):
        result.backward(result.detach())
    for shard, whole in zip(shards, wholes, strict=True):
        torch.testing.assert_close(shard.grad.full_tensor(), whole.grad)


@on_two_ranks
@every_strategy
def test_activation_checkpoint_with_an_empty_shard(ranks, strategy):
    ranks.run(checkpointed, strategy)


def peak_memory(action):
    """The most bytes of tensors that are alive at once, kernels' own buffers included."""
    if device.KIND:
        action()  # The group and cuBLAS allocate their workspaces on first use.
        return device.added_memory(action)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        action()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@models.computing()
def long_sequence(rank, size, length):
    mesh = dtensors.meshes()[0]

    def peak(features=(8, 8), mask=None, **options):
        wholes = qkv(1, (1, 1, 1), length, length, features, torch.float32)
        shards = [spread(whole, mesh, [SEQUENCE]).requires_grad_() for whole in wholes]

        def step():
            result = attention(*shards, mask, **options)
            result.backward(result.detach())

        with in_blocks_of(32):
            return peak_memory(step)

    # It has rows, and takes no memory until something converts it.
    expanded = (noise(length) > -1).expand(length, length)
    return {
        "plain": peak(),
        "causal": peak(is_causal=True),
        "masked": peak(mask=expanded),
        "keys": peak(mask=expanded[0], is_causal=True),
        "documents": peak(documents=torch.arange(length) // 300 % 2, is_causal=True),
        "unfused": peak(features=(8, 4), is_causal=True),
        "dropout": peak(dropout_p=0.1),
    }


@pytest.mark.models(usually="shm-2", size=2)
def test_memory_is_far_below_a_ranks_share_of_the_scores(ranks):
    length = 2048
    share = length // ranks.size * length * 4
    for peaks in ranks.run(long_sequence, length):
        for case, peak in peaks.items():
            assert length * 8 * 4 < peak < share / 4, case  # At least the gathered keys.


@models.computing()
def refusing(rank, size):
    line = dtensors.meshes()[0]
    other = init_device_mesh(here().type, (size,), mesh_dim_names=("other",))

    def shard(*shape, dim=BATCH, mesh=line, dtype=torch.float64):
        return spread(noise(*shape, dtype=dtype), mesh, [dim])

    x = shard(1, 4, 5, 8)  # Ranks with an empty shard must raise too.
    for changes, error, message in [
        ({"query": noise(1, 4, 5, 8)}, TypeError, "query must be a DTensor"),
        ({"value": noise(1, 4, 5, 8)}, TypeError, "value must be a DTensor"),
        ({"attn_mask": [True] * 5}, TypeError, "attn_mask must be a DTensor"),
        ({"key": shard(1, 4, 5, 8, mesh=other)}, ValueError, "key is on"),
        ({"query": shard(8)}, ValueError, "query has 1 dimensions"),
        ({"key": shard(1, 4, 5, 8, dtype=torch.float32)}, ValueError, "key is torch.float32"),
        ({"key": shard(1, 4, 5, 7)}, ValueError, "key has 7 features"),
        ({"value": shard(1, 4, 6, 8)}, ValueError, "value has 6 positions"),
        ({"key": shard(1, 2, 5, 8)}, ValueError, "key has shape .* enable_gqa"),
        ({"key": shard(1, 3, 5, 8), "enable_gqa": True}, ValueError, "key has 3 heads"),
        ({"attn_mask": shard(5, 4)}, ValueError, "attn_mask has shape"),
        ({"attn_mask": shard(5, 5, dtype=torch.int32)}, ValueError, "attn_mask is torch.int32"),
        ({"documents": noise(1, 5)}, TypeError, "documents must be .* not torch.float64"),
        ({"documents": torch.arange(4)}, ValueError, r"documents has shape \[4], but"),
        ({"documents": torch.eye(2, 5).long()}, ValueError, r"for a batch of \[1]"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"strategy": "star"}, ValueError, "strategy is 'star', but must be .*ring"),
    ]:
        with pytest.raises(error, match=message):
            attention(**{"query": x, "key": x, "value": x, **changes})


@on_two_ranks
def test_bad_arguments_are_named(ranks):
    ranks.run(refusing)
