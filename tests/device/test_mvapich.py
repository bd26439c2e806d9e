"""A real CUDA-aware MPI is given device pointers, and carries them by CUDA IPC.

On the mock GPU that MPI is conda-forge's CUDA build of MVAPICH. It crashes if it takes a device
pointer for the host's, since the host cannot touch the mock's memory.
"""

import pytest
import torch
import torch.distributed as dist

import collectives
from support import device, launch, programs, tensors
from support.pool import group_with
from support.tensors import CHANNELS_LAST, CONTIGUOUS, NARROWED, Scene

SHAPE = (2, 64, 56, 56)  # MVAPICH copies a small message or MPI_Allgather through the host.
LAYOUTS = {
    "channels_last": [CHANNELS_LAST],
    "mixed": [CHANNELS_LAST, CONTIGUOUS, NARROWED],
}


def part(sender, block):
    return tensors.operands(SHAPE, torch.float16, 10 * sender + block)


def all_gather(rank, size, layout, group):
    scene = Scene(torch.float16)
    outputs = [scene.output(part(r, r), layout) for r in range(size)]
    dist.all_gather(outputs, scene.input(part(rank, rank), layout), group)
    scene.check()


def all_gather_flat(rank, size, layout, group):
    scene = Scene(torch.float16)
    output = scene.output(torch.cat([part(r, r) for r in range(size)]), layout)
    tensors.all_gather_flat(output, scene.input(part(rank, rank), layout), group)
    scene.check()


def reduce_scatter(rank, size, layout, group):
    scene = Scene(torch.float16)
    output = scene.output(tensors.reduced([part(r, rank) for r in range(size)], "SUM"), layout)
    dist.reduce_scatter(
        output, [scene.input(part(rank, r), layout) for r in range(size)], group=group
    )
    scene.check()


def reduce_scatter_flat(rank, size, layout, group):
    scene = Scene(torch.float16)
    output = scene.output(tensors.reduced([part(r, rank) for r in range(size)], "SUM"), layout)
    whole = scene.input(torch.cat([part(rank, r) for r in range(size)]), layout)
    tensors.reduce_scatter_flat(output, whole, group=group)
    scene.check()


def run_and_count(rank, size, collective, layouts):
    """The route, and on the mock the calls that the collective has made."""
    group, choices = group_with(workspace="16M"), LAYOUTS[layouts]
    before = device.mock.counts() if device.mock else None
    collective(rank, size, choices[rank % len(choices)], group)
    route = collectives.info(group).cuda
    assert route.transport == "mpi" and "takes device pointers" in route.reason, route
    return device.mock.counts() - before if device.mock else None


def assert_went_by_ipc(made):
    assert any(name.startswith("device buffers for MPI") for name in made), made
    assert made["cudaIpcGetMemHandle"] > 0 and made["cudaIpcOpenMemHandle"] > 0, made


@pytest.mark.pools("aware")
@pytest.mark.parametrize("layouts", LAYOUTS)
@pytest.mark.parametrize(
    "collective", [all_gather, all_gather_flat, reduce_scatter, reduce_scatter_flat]
)
def test_float16_channels_last(peers, collective, layouts):
    for made in filter(None, peers.run(run_and_count, collective, layouts)):
        assert_went_by_ipc(made)


def over_ucx():
    device.install()
    device.mirror_collectives()
    torch.cuda.set_device(device.here())
    rank, size = programs.start(60), dist.get_world_size()
    before = device.mock.counts()
    for collective in (all_gather, reduce_scatter):
        run_and_count(rank, size, collective, "mixed")
    made = device.mock.counts() - before
    assert_went_by_ipc(made)
    # Of MVAPICH's two paths, only UCX asks the driver for several attributes at once.
    assert made["cuPointerGetAttributes"] > 0, made
    dist.destroy_process_group()


@pytest.mark.mock
def test_over_ucx_as_between_hosts(aware_mpi, device_env):
    env = {**device_env, "DENSECOLL_CUDA": "mpi", "MPIR_CVAR_NOLOCAL": "1"}
    aware_mpi.run(2, *launch.job(over_ucx), env=env).check()
