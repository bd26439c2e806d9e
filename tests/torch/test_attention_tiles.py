"""Attention's tiles and their kernels, in one process."""

import itertools

import pytest
import torch


def test_tiles_cover_each_visible_score_once():
    from collectives.dtensor._tiles import _visible

    for first, rows, keys, diagonal in itertools.product((0, 2), (1, 2, 5), (1, 4), range(-8, 6)):
        covered = torch.zeros(first + rows, keys)
        for own, seen, causal in _visible(first, first + rows, keys, diagonal):
            tile = torch.ones_like(covered[own, seen])
            assert tile.numel() and (tile.size(0) == tile.size(1) or not causal)
            covered[own, seen] += tile.tril() if causal else tile
        visible = torch.ones_like(covered).tril(diagonal)
        visible[:first] = 0
        assert torch.equal(covered, visible)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize(("name", "masked"), [("flash", 0), ("efficient", 0), ("efficient", 1)])
def test_gpu_kernels_are_called_as_torch_declares_them(name, masked, dropout):
    """Meta tensors check the arguments and the shapes, where there is no GPU to check values."""
    from collectives.dtensor._attention_kernels import KERNELS, Softmax, Tile

    shapes = [(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8), (2, 4, 5, 7)]
    query, key, value, mask = (torch.empty(s, dtype=torch.half, device="meta") for s in shapes)
    tile = Tile(query, key, value, mask[:1, :1] if masked else None, causal=False)
    kernel = KERNELS[name](0.5, dropout)
    found = kernel.forward(tile)
    assert (found.weighted.shape, found.shift.shape) == (query.shape, (2, 4, 5, 1))
    rows = Softmax(found.weighted, found.shift, found.shift)
    gradients = kernel.backward(tile, rows, query, of_mask=bool(masked))
    assert [x.shape for x in gradients] == shapes[: 3 + masked]
