"""On a rank: meshes, and the ways to spread models.Transformer over them.

torch's modules are imported where they are used, since that takes seconds and every rank that
imports a test's file would pay.
"""

import functools

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from collectives import Options
from support.models import here


@functools.cache
def line():
    return init_device_mesh(here().type, (dist.get_world_size(),))


@functools.cache
def grid(inner=None):
    """2 x 2. `inner` names a transport for the second dimension, as if each row were a host."""
    if inner is None:
        return init_device_mesh(here().type, (2, 2), mesh_dim_names=("outer", "inner"))
    rows, columns = [[0, 1], [2, 3]], [[0, 2], [1, 3]]
    across, _ = dist.new_subgroups_by_enumeration(columns)
    within, _ = dist.new_subgroups_by_enumeration(
        rows, pg_options=Options(cpu=inner, host_id="one")
    )
    # DTensor's caches tell meshes apart by their names, and not by their groups.
    names = (f"across_{inner}", f"within_{inner}")
    return DeviceMesh.from_group([across, within], here().type, rows, mesh_dim_names=names)


def dimensions(mesh):
    return [mesh[name] for name in mesh.mesh_dim_names]


def fully_sharded(model, mesh, dtype=None, reduce_dtype=None):
    """FSDP2, or on a mesh of two dimensions HSDP. It computes in `dtype`."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype or dtype))
    return model


def tensor_parallel(model, mesh, sequence=False):
    """With `sequence`, what lies between the sharded layers is split along the sequence."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        PrepareModuleInput,
        RowwiseParallel,
        SequenceParallel,
        parallelize_module,
    )

    between = Shard(1) if sequence else Replicate()
    block = {
        "attention": PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate()),
        **{f"attention.{name}": ColwiseParallel() for name in ("query", "key", "value")},
        "attention.out": RowwiseParallel(output_layouts=between),
        "up": ColwiseParallel(input_layouts=between),
        "down": RowwiseParallel(output_layouts=between),
    }
    if sequence:
        block |= {name: SequenceParallel() for name in ("attention_norm", "mlp_norm")}
    plan = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        **{f"blocks.*.{name}": style for name, style in block.items()},
        "head": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh, plan)


def fully_sharded_tensor_parallel(model, mesh):
    data, tensor = dimensions(mesh)
    return fully_sharded(tensor_parallel(model, tensor, sequence=True), data)
