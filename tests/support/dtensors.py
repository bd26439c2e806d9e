"""On a rank: DTensors made without communication, and their comparison with whole tensors.

A placement is written as the dim that it shards, "R", or the operator of a partial one. DTensor is
imported where it is used, since that takes seconds.
"""

import functools
import itertools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import collectives
from support.models import here


@functools.cache
def meshes():
    """A line, and if the ranks make one, a grid. gloo would take most of the time."""
    size = dist.get_world_size()
    shapes = [(size,)] + ([(2, 2)] if size == 4 else [(1, size)] if here().type == "cuda" else [])
    found = []
    for shape in shapes:
        # DTensor's caches tell meshes apart by their names, and not by their groups.
        names = tuple(f"axis_{axis}_of_{len(shape)}" for axis in range(len(shape)))
        quick = {name: ("densecoll", collectives.Options(cpu="shm")) for name in names}
        override = quick if collectives.info().cpu.transport == "gloo" else None
        found.append(
            init_device_mesh(here().type, shape, mesh_dim_names=names, backend_override=override)
        )
    return found


def every_placement(mesh, *choices):
    return itertools.product(choices, repeat=mesh.ndim)


def placements(placed):
    from torch.distributed.tensor import Partial, Replicate, Shard

    return tuple(
        Shard(p) if isinstance(p, int) else Replicate() if p == "R" else Partial(p) for p in placed
    )


def noise(*shape, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(here(), dtype)


def spread(whole, mesh, placed):
    from torch.distributed.tensor import DTensor

    local = whole.detach()
    for axis, p in enumerate(placed):
        parts, part = mesh.size(axis), mesh.get_local_rank(axis)
        if isinstance(p, int):
            chunks = local.chunk(parts, p)
            local = chunks[part] if part < len(chunks) else local.narrow(p, 0, 0)
        elif p == "max":
            local = local - part
        elif p != "R":
            local = local / (parts if p == "sum" else 1) + (2 * part + 1 - parts)
    return DTensor.from_local(
        local.clone(), mesh, placements(placed), shape=whole.shape, stride=whole.stride()
    )


def collectives_on(mesh):
    """How many have run on its groups so far, whoever called them."""
    backends = [group._get_backend(here()) for group in mesh.get_all_groups()]
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def assert_same(got, want, **tolerance):
    """Compares each rank's own shard, so that replicas which differ cannot hide."""
    assert got.shape == want.shape
    placed = [p.dim if p.is_shard() else "R" for p in got.placements]
    local = got.redistribute(placements=placements(placed)).to_local()
    torch.testing.assert_close(local, spread(want, got.device_mesh, placed).to_local(), **tolerance)


def compare(name, reference, mesh, operands, *arguments, silent=None, tolerance=None, **options):
    """Checks collectives.dtensor's function and its gradients, and returns its result.

    `operands` are pairs of a whole tensor and its placements. `silent` says whether forward and
    backward do without communication.
    """
    wholes = [whole.detach().requires_grad_(whole.is_floating_point()) for whole, _ in operands]
    shards = [
        spread(whole, mesh, placed).requires_grad_(whole.is_floating_point())
        for whole, placed in operands
    ]
    tolerances = {} if tolerance is None else {"atol": tolerance, "rtol": tolerance}
    try:
        want = reference(*wholes, *arguments, **options)
        gradient = noise(*want.shape, seed=99, dtype=want.dtype)
        want.backward(gradient)
        before = collectives_on(mesh)
        got = getattr(collectives.dtensor, name)(*shards, *arguments, **options)
        placed = [p.dim if p.is_shard() else "R" for p in got.placements]
        leaves = [shard for shard in shards if shard.requires_grad]
        gradients = torch.autograd.grad(got, leaves, spread(gradient, mesh, placed))
        if silent is not None and (silent or min(mesh.shape) > 1):
            assert (collectives_on(mesh) == before) == silent
        assert_same(got.detach(), want.detach(), **tolerances)
        wanted = [whole.grad for whole in wholes if whole.requires_grad]
        for pair in zip(gradients, wanted, strict=True):
            assert_same(*pair, **tolerances)
    except Exception as error:
        case = [(tuple(whole.shape), placed) for whole, placed in operands]
        raise AssertionError(f"{name} of {case}, {arguments}, {options} on {mesh}") from error
    return got
