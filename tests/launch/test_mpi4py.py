"""collectives.from_mpi4py, in fresh processes."""

import datetime
import time

import pytest
import torch
import torch.distributed as dist

import collectives
from support import launch
from support.tensors import ramp, ramp_sum


def use(group, world_ranks, comm):
    assert (group.rank(), group.size()) == (comm.rank, comm.size)
    mine = world_ranks[comm.rank]
    gathered = collectives.all_gather(ramp(mine, 30, 40).t(), 1, group=group)
    assert torch.equal(gathered, torch.cat([ramp(r, 30, 40).t() for r in world_ranks], 1))
    shared = ramp(mine, 5000)
    dist.broadcast(shared, dist.get_global_rank(group, 0), group)
    assert torch.equal(shared, ramp(world_ranks[0], 5000))


def simulation():
    """Ranks 2 and 0 train by themselves, and then all three have a default group."""
    from mpi4py import MPI  # After collectives, which lets it find MVAPICH.

    world = MPI.COMM_WORLD
    pair = world.Split(MPI.UNDEFINED if world.rank == 1 else 0, -world.rank)
    # Receives of the program's that are pending meanwhile must catch nothing of ours.
    comms = [comm for comm in (world, pair) if comm != MPI.COMM_NULL]
    buffers = [bytearray(64) for _ in comms]
    requests = [
        c.Irecv(box, MPI.ANY_SOURCE, MPI.ANY_TAG) for c, box in zip(comms, buffers, strict=True)
    ]
    if world.rank == 1:
        with pytest.raises(ValueError, match="an intracommunicator that this rank belongs to"):
            collectives.from_mpi4py(pair)
    else:
        group = collectives.from_mpi4py(pair)
        assert group is dist.group.WORLD and collectives.info().cpu.transport == "mpi"
        use(group, [2, 0], pair)
        use(dist.new_group(), [2, 0], pair)
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(4, 1), process_group=group
        )
        model(ramp(world.rank, 1, 4)).backward()
        assert torch.equal(model.module.weight.grad, ramp_sum([0, 2], 1, 4) / 2)
    with pytest.raises(ValueError, match="must all be in one default group"):
        collectives.from_mpi4py(world)
    if dist.is_initialized():
        dist.destroy_process_group()

    use(collectives.from_mpi4py(world), [0, 1, 2], world)
    if world.rank == 0:  # So the ranks have made different numbers of groups.
        use(collectives.from_mpi4py(MPI.COMM_SELF), [0], MPI.COMM_SELF)
    for transport in ("mpi", "shm") * (world.rank != 1):
        group = collectives.from_mpi4py(pair, options=collectives.Options(cpu=transport))
        assert dist.get_process_group_ranks(group) == [2, 0]
        use(group, [2, 0], pair)
        dist.destroy_process_group(group)
    assert not any(request.Test() for request in requests)
    world.Barrier()
    for comm in comms:
        comm.Send(b"mine", (comm.rank + 1) % comm.size)
    MPI.Request.Waitall(requests)
    assert all(buffer.startswith(b"mine") for buffer in buffers)
    print(MPI.Get_library_version().split()[0], flush=True)


def test_groups_from_communicators(mpi):
    library = {"mpich": "MPICH", "mvapich": "MVAPICH", "openmpi": "Open"}[mpi.name]
    output = mpi.run(3, *launch.job(simulation), preload=launch.SLOW_IMPORTS).check()
    assert output.count(library) == 3


def one_rank_is_late():
    from mpi4py import MPI

    if MPI.COMM_WORLD.rank == 1:
        time.sleep(600)
    collectives.from_mpi4py(MPI.COMM_WORLD, timeout=datetime.timedelta(seconds=0.5))


def test_a_late_rank_ends_the_job_at_the_timeout(mpi):
    ended = mpi.run(2, *launch.job(one_rank_is_late))
    assert ended.status != 0
    assert "from_mpi4py, which needs every rank of comm: reached the timeout" in ended.output


def test_library_that_mpi4py_chose_wrongly_is_named(named_mpi):
    program = "from mpi4py import MPI; import support.programs as p; p.start()"
    env = {"MPI4PY_LIBMPI": str(named_mpi("mpich").library), "MPI4PY_RC_INITIALIZE": "0"}
    ended = named_mpi("openmpi").run(2, "-c", program, env=env)
    assert "set MPI4PY_LIBMPI to the launcher's libmpi.so, or import collectives" in ended.output


def test_comm_must_be_a_communicator():
    program = "import collectives; collectives.from_mpi4py(0)"
    env = {"MPI4PY_RC_INITIALIZE": "0"}
    output = launch.run([*launch.forked_python(), "-c", program], env).output
    assert "comm must be an mpi4py communicator" in output
