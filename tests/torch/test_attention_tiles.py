"""Attention's tiles and their kernels, in one process."""

import itertools
import math
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

GPU_KERNELS = ["cudnn_attention", "flash_attention", "efficient_attention"]


def tiles_of(length, mask=None, documents=None, diagonal=None, kernels=("plain", "masked")):
    from collectives.dtensor._tiles import Call, Tiling

    x, whole = torch.empty(2, 1, length, 8), range(length)
    documents = None if documents is None else documents[:, None, None]
    tensors = x, x, x, mask, documents, None
    call = Call(*tensors, length, length, 0, diagonal, 1.0, 0.0, kernels, [], False)
    return list(Tiling(call).tiles(whole, whole))


def coverage(tiles, length):
    """How many times each score is computed and not masked."""
    covered = torch.zeros(2, 1, length, length)
    for batch, rows, keys, mask, causal, _ in tiles:
        tile = covered[batch, :, rows.start : rows.stop, keys.start : keys.stop]
        assert tile.numel() and not (causal and (mask is not None or len(rows) != len(keys)))
        ones = torch.ones_like(tile)
        tile += ones.tril() if causal else ones if mask is None else mask
    return covered


def test_tiles_cover_the_scores_below_a_diagonal_once():
    from collectives.dtensor._tiles import below_diagonal

    spans = [range(1), range(2, 4), range(1, 6)]
    for rows, keys, diagonal in itertools.product(spans, spans, range(-7, 8)):
        tiles = [
            (slice(None), i, j, None, c, "") for i, j, c in below_diagonal(rows, keys, diagonal)
        ]
        want = coverage([(slice(None), rows, keys, None, False, "")], 6).tril(diagonal)
        assert torch.equal(coverage(tiles, 6), want)


def test_tiles_cover_what_documents_and_masks_show_once():
    generator, length = torch.Generator().manual_seed(0), 24
    dice = torch.rand(4, 2, length, generator=generator)
    packed = [(dice[0] < 0.2).cumsum(1), (dice[1, :1] < 0.7).cumsum(1)]
    padding = torch.arange(length) >= torch.tensor([[5], [length]])
    dense = torch.rand(length, length, generator=generator) < 0.3
    masks = [None, padding[:, None, None], dice[2, :, None, None] < 0.8, dense[None, None]]
    for documents, mask, diagonal in itertools.product(
        [None, *packed, packed[0] % 2], masks, [None, 0, -3]
    ):
        want = torch.ones(2, 1, length, length).tril(length if diagonal is None else diagonal)
        if documents is not None:
            want *= documents[:, None, :, None] == documents[:, None, None]
        with mock.patch.dict("collectives.dtensor._tiles.BLOCK_LIMITS", cpu=(12, 100)):
            tiles = tiles_of(length, mask, documents, diagonal)
        assert torch.equal(coverage(tiles, length), want if mask is None else want * mask)
        assert all(tile.mask is None or tile.mask.any() for tile in tiles)


def test_long_documents_and_padding_need_no_mask_and_no_hidden_score():
    documents = torch.arange(1000)[None] // 250
    padding = (torch.arange(1000) >= torch.tensor([[0], [600]]))[:, None, None]
    tiles = tiles_of(1000, padding, documents, 0)
    assert [(tile.batch.start, tile.rows, tile.keys) for tile in tiles] == [
        *((0, range(at, at + 250), range(at, at + 250)) for at in range(0, 1000, 250)),
        *((1, span, span) for span in (range(600, 750), range(750, 1000))),
    ]
    assert {tile[3:] for tile in tiles} == {(None, True, "plain")}


def test_short_documents_share_tiles():
    tiles = tiles_of(640, documents=torch.arange(640)[None] // 2, diagonal=0)
    assert [(len(tile.rows), len(tile.keys), tile.kernel) for tile in tiles] == [
        (64, 64, "masked")
    ] * 10


def test_a_tile_that_an_added_mask_hides_is_left_out():
    mask = torch.zeros(1, 1, 512, 512).index_fill(2, torch.arange(256), -math.inf)
    assert [tile.rows for tile in tiles_of(512, mask)] == [range(256, 512)]


def test_cudnn_gets_no_single_row_or_key():
    tiles = tiles_of(5, diagonal=1, kernels=["cudnn_attention"] * 2)
    assert [(len(tile.rows), len(tile.keys), tile.kernel) for tile in tiles] == [
        (5, 1, "math"),
        (4, 4, "cudnn_attention"),
        (1, 4, "math"),
    ]


def on_meta(*shape, dtype=torch.half):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("order", "changes", "chosen"),
    [
        ("cudnn flash efficient", {}, "cudnn cudnn"),  # An H100's.
        ("flash efficient cudnn", {}, "flash efficient"),
        ("flash cudnn", {}, "flash cudnn"),
        ("flash", {}, "flash math"),
        ("cudnn flash efficient", {"varying": True}, "flash efficient"),
        ("cudnn flash efficient", {"mask": on_meta(1).requires_grad_()}, "cudnn efficient"),
        ("cudnn flash efficient", {"mask": on_meta(1, dtype=torch.float)}, "cudnn math"),
        ("cudnn flash efficient", {"dropout": 1.0}, "math math"),
        ("math flash", {}, "math math"),
    ],
)
def test_gpu_kernels_come_in_torchs_order(order, changes, chosen):
    """The GPU is taken to have every kernel that sdpa_kernel allows."""
    from collectives.dtensor._attention_kernels import choose

    def named(words):
        return [word if word == "math" else f"{word}_attention" for word in words.split()]

    cuda = torch.backends.cuda
    allowed = {
        "can_use_cudnn_attention": lambda _: cuda.cudnn_sdp_enabled(),
        "can_use_flash_attention": lambda _: cuda.flash_sdp_enabled(),
        "can_use_efficient_attention": lambda _: cuda.mem_efficient_sdp_enabled(),
    }
    backends = [getattr(SDPBackend, name.upper()) for name in named(order)]
    options = {"mask": None, "dropout": 0.0, "varying": False, **changes}
    with mock.patch.multiple(cuda, **allowed), sdpa_kernel(backends, set_priority=True):
        assert choose([on_meta(2, 4, 5, 8)] * 3, **options) == named(chosen)


class Calls(TorchDispatchMode):
    """Keeps the arguments, by name, and the results of the fused kernels."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        results = operator(*arguments, **(options or {}))
        if "scaled_dot_product" in operator.name():
            names = [argument.name for argument in operator._schema.arguments]
            self.seen.append((dict(zip(names, arguments, strict=False)) | options, results))
        return results


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("name", GPU_KERNELS)
def test_gpu_kernels_are_called_as_torch_declares_them(name, dropout):
    """Meta tensors check the arguments and the layouts, where there is no GPU to check values."""
    from collectives.dtensor._attention_kernels import Fused, Softmax

    query, key = on_meta(2, 9, 4, 8).transpose(1, 2)[:, :, :5], on_meta(2, 2, 7, 8)
    for mask in [None] if name == "flash_attention" else [None, on_meta(1, 1, 5, 7)]:
        of_mask = mask is not None and name == "efficient_attention"
        kernel = Fused(name, query, key, key, mask, False, 0.5, dropout)
        with Calls() as calls:
            found = kernel.forward()
            rows = Softmax(on_meta(2, 4, 5, 8), found.shift, found.shift)
            gradients = kernel.backward(rows, on_meta(2, 4, 5, 8), of_mask)
        assert (found.weighted.shape, found.shift.shape) == (query.shape, (2, 4, 5, 1))
        of_key = (2, 4, 7, 8) if name == "efficient_attention" else key.shape
        shapes = [query.shape, of_key, of_key, (2, 4, 5, 7)]
        assert [x.shape for x in gradients] == shapes[: 3 + of_mask]

        (forward, (result, logarithm, *_)), *_, (backward, _) = calls.seen
        for arguments in (forward, backward):
            assert (arguments["scale"], arguments.get("dropout_p", 0.0)) == (0.5, dropout)
            assert (arguments.get("attn_bias") is None) == (mask is None)
        assert backward["logsumexp"].shape == logarithm.shape
        assert backward["logsumexp"].is_contiguous()
        if name != "flash_attention":  # That kernel copies what it needs to.
            assert backward["out"].stride() == result.stride()
        if name == "cudnn_attention":
            assert backward["grad_out"].stride() == result.stride()
