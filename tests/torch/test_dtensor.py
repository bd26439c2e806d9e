"""collectives.dtensor's squeeze and interpolate, beside the unsharded operations."""

import contextlib
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh

import collectives
from support import dtensors, models
from support.dtensors import compare, noise, spread

pytestmark = pytest.mark.models(usually="shm-2,gloo-4")


@models.computing()
def squeezing(rank, size):
    cases = [
        ((size, 8, 1), None),  # Every shard has one row.
        ((size - 1, 1, 3), None),  # One is empty.
        ((1, 3, 1), None),
        ((1, 3, 1), 0),
        ((1, 3, 1), -1),
        ((1, 3, 1), -2),
        ((1, 3, 1), ()),
        ((1, 1, 5), (-2, 0, 2)),
        ((1, 1, 1), None),
        ((1, 0, 2), [0, 1]),
    ]
    for mesh, (shape, dim) in itertools.product(dtensors.meshes(), cases):
        dims = () if dim is None else (dim,)
        for placed in dtensors.every_placement(mesh, 0, 1, 2, "R", "sum"):
            compare("squeeze", torch.squeeze, mesh, [(noise(*shape), placed)], *dims)


def test_squeeze_decides_by_the_global_shape(ranks):
    ranks.run(squeezing)


@models.computing()
def squeezed_placements(rank, size):
    squeeze, mesh = collectives.dtensor.squeeze, dtensors.meshes()[-1]
    whole = noise(3, 1, 2, 1).permute(1, 2, 3, 0)
    for before, after in [(1, 0), (3, 1), ("R", "R"), ("sum", "sum"), ("max", "max")]:
        x = spread(whole, mesh, [before] * mesh.ndim)
        count = dtensors.collectives_on(mesh)
        got = squeeze(x)
        assert dtensors.collectives_on(mesh) == count
        assert got.placements == dtensors.placements([after] * mesh.ndim)
        assert got.stride() == whole.squeeze().stride()
        assert got.to_local().data_ptr() == x.to_local().data_ptr()
        torch.testing.assert_close(got.full_tensor(), whole.squeeze())
    for tensor in (whole, whole > 0):
        got = squeeze(spread(tensor, mesh, [2] * mesh.ndim))
        assert got.placements == dtensors.placements(["R"] * mesh.ndim)
        assert got.to_local().stride() == got.stride() == whole.squeeze().stride()
        assert torch.equal(got.to_local(), tensor.squeeze())
    compare("squeeze", torch.squeeze, mesh, [(noise(), ["R"] * mesh.ndim)], -1)


def test_squeeze_renumbers_placements_and_is_a_view(ranks):
    ranks.run(squeezed_placements)


@models.computing()
def squeezing_strided_shards(rank, size):
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    whole, mesh = noise(1, 4 * size, 3), dtensors.meshes()[-1]
    placements = [_StridedShard(1, split_factor=2), Shard(1)]  # As FSDP2 over tensor parallel has.
    x = distribute_tensor(whole, mesh, placements, src_data_rank=None)
    got = collectives.dtensor.squeeze(x.requires_grad_())
    got.backward(got.detach())
    assert torch.equal(got.full_tensor(), whole[0])
    assert torch.equal(x.grad.full_tensor(), whole)


@pytest.mark.models(usually="gloo-4", size=4)
def test_squeeze_of_torchs_strided_shards(ranks):
    ranks.run(squeezing_strided_shards)


MODES = [
    ((5,), {"size": 8}),
    ((5,), {"scale_factor": 1.7, "mode": "linear"}),
    ((5,), {"size": (3,), "mode": "area"}),
    ((3, 5), {"scale_factor": (1.5, 0.7), "mode": "nearest-exact"}),
    ((3, 5), {"size": (4, 7), "mode": "bilinear", "align_corners": True}),
    ((3, 5), {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True}),
    ((3, 5), {"size": 2, "mode": "bilinear", "antialias": True}),
    ((3, 5), {"scale_factor": 1.7, "mode": "bicubic"}),
    ((3, 5), {"size": (2, 3), "mode": "bicubic", "antialias": True}),
    ((3, 5), {"scale_factor": 0.7, "mode": "area"}),
    ((3, 2, 3), {"scale_factor": 2}),
    ((3, 2, 3), {"size": (4, 3, 2), "mode": "trilinear"}),
]


@models.computing()
def interpolating(rank, size):
    for mesh, (turn, (extents, options)) in itertools.product(dtensors.meshes(), enumerate(MODES)):
        whole = noise(1, 3, *extents)
        every = list(dtensors.every_placement(mesh, 0, 1, 2, -1, "R", "sum"))
        for placed in every if mesh.ndim == 1 else every[turn % 5 :: 5]:  # The modes take turns.
            local = set(placed) <= {0, 1, "R"} or None
            operands = [(whole, placed)]
            got = compare("interpolate", F.interpolate, mesh, operands, silent=local, **options)
            assert got.placements == dtensors.placements(
                {-1: whole.dim() - 1, "sum": "R"}.get(p, p) for p in placed
            )


def test_interpolate_keeps_shards_and_is_silent_for_whole_planes(ranks):
    ranks.run(interpolating)


@models.computing()
def interpolated_formats(rank, size):
    mesh = dtensors.meshes()[0]
    for placed in (0, 1, 2):
        whole = noise(2, 1, 5, 3).permute(0, 3, 1, 2)
        got = compare("interpolate", F.interpolate, mesh, [(whole, [placed])], (4, 6))
        for tensor in (got, got.to_local()):
            assert tensor.permute(0, 2, 3, 1).is_contiguous()
        pixels = (whole.abs() * 50).to(torch.uint8)
        got = collectives.dtensor.interpolate(spread(pixels, mesh, [placed]), scale_factor=2)
        assert torch.equal(got.full_tensor(), F.interpolate(pixels, scale_factor=2))


def test_interpolate_keeps_channels_last_and_takes_bytes(ranks):
    ranks.run(interpolated_formats)


@models.computing()
def interpolating_deterministically(rank, size):
    from torch._decomp.decompositions import _upsample_linear_vec

    # On a GPU, F.interpolate takes the decomposition by itself.
    decomposed = mock.Mock(wraps=_upsample_linear_vec)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("torch._C._nn.upsample_bilinear2d", decomposed))
        stack.enter_context(
            mock.patch("torch._decomp.decompositions._upsample_linear_vec", decomposed)
        )
        stack.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True)
        mesh = dtensors.meshes()[-1]
        for placed in dtensors.every_placement(mesh, 0, 1, 2, "R"):
            decomposed.reset_mock()
            operands = [(noise(1, 3, 3, 4), placed)]
            compare("interpolate", F.interpolate, mesh, operands, (5, 7), mode="bilinear")
            assert decomposed.call_count >= 2


def test_interpolate_through_the_deterministic_decomposition(ranks):
    ranks.run(interpolating_deterministically)


@models.computing()
def refusing(rank, size):
    squeeze, interpolate = collectives.dtensor.squeeze, collectives.dtensor.interpolate
    whole, mesh = noise(2, 1, 3), dtensors.meshes()[0]
    x = spread(whole, mesh, [1])
    group = dist.new_group(backend="gloo")
    foreign = spread(whole, DeviceMesh.from_group(group, whole.device.type), ["R"])
    for function in (squeeze, functools.partial(interpolate, size=4)):
        with pytest.raises(TypeError, match="x must be a DTensor, not Tensor"):
            function(whole)
        with pytest.raises(ValueError, match="mesh of x, the group has the backend gloo"):
            function(foreign)
    dist.destroy_process_group(group)
    for dim, error in [(3, IndexError), ((0, -4), IndexError), ((1, -2), ValueError)]:
        with pytest.raises(error, match="dim is"):
            squeeze(x, dim)
    for dim in (1.0, True, "0"):
        with pytest.raises(TypeError, match="dim must be an int"):
            squeeze(x, dim)
    with pytest.raises(ValueError, match="x has 2 dimensions"):
        interpolate(squeeze(x), 4)
    with pytest.raises(ValueError, match="size or scale_factor"):  # Also where x is empty.
        interpolate(x)


def test_bad_arguments_are_named(ranks):
    ranks.run(refusing)


@models.computing()
def squeezed_in_place(rank, size):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh(models.here().type, (size,))
    leaf = distribute_tensor(torch.ones(size, 8, 1), mesh, [Shard(0)]).requires_grad_()
    base = leaf * 1
    collectives.dtensor.squeeze(base, 2).mul_(2)
    base.sum().backward()
    assert leaf.grad.full_tensor().eq(2).all()


def test_autograd_knows_that_a_squeezed_tensor_is_a_view(ranks):
    ranks.run(squeezed_in_place)
