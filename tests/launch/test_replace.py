"""DENSECOLL_REPLACE and collectives.replace, with programs that need only torch."""

import os
import sys
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional
from torch.distributed import distributed_c10d as c10d

import collectives
from collectives import _settings, _torch
from collectives._bootstrap import _replace
from collectives._torch import nccl2_factory
from collectives._transports import _nccl
from collectives.doctor import install, settings
from support import device, launch, unchanged
from support.launch import Plain, job
from support.programs import say
from support.tensors import ramp, ramp_sum

BOTH = "cpu:gloo,cuda:nccl"


def backend_for(kind, group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device(kind)).name()


def check_sum(group=None, all_reduce=dist.all_reduce):
    total = ramp(dist.get_rank(), 20, 30)
    all_reduce(total.t() if backend_for("cpu", group) == "densecoll" else total, group=group)
    members = dist.get_process_group_ranks(group or dist.group.WORLD)
    assert torch.equal(total, ramp_sum(members, 20, 30))


def ddp_and_a_mesh(folder):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("copies", "shards"))
    side = dist.new_group(backend="gloo")
    dist.monitored_barrier(side)
    replicated = torch.nn.parallel.DistributedDataParallel(unchanged.network(), process_group=side)
    sharded = fully_shard(unchanged.network(), mesh=mesh)
    return [*unchanged.losses_in_training(replicated), *unchanged.losses_in_training(sharded)]


@unchanged.under_each_launcher
def test_ddp_and_fsdp_give_gloos_losses(named_mpi, launcher):
    named_mpi("mpich")
    unchanged.check_beside_gloo(ddp_and_a_mesh, launcher)


def names_of(group):
    return dist.get_backend(group), dist.get_backend_config(group), group.name()


def asks_for_each_name():
    dist.init_process_group("gloo")
    stock = dist.new_group(backend="gloo")
    collectives.replace("nccl", "gloo", "mpi")
    assert backend_for("cpu") == "gloo"
    for name in ("gloo", "GLOO", "nccl", "mpi", BOTH, "cuda:nccl,cpu:gloo", "cpu:gloo", None):
        group = dist.new_group(backend=name)
        assert backend_for("cpu", group) == backend_for("cuda", group) == "densecoll"
        assert dist.get_backend(group) == (name or "gloo").lower()
        check_sum(group)
        group.barrier().wait()
        dist.destroy_process_group(group)
    assert names_of(dist.new_group(backend="gloo")) == names_of(stock)
    assert names_of(dist.new_group(backend="mpi")) == ("mpi", "cpu:mpi,cuda:mpi", "mpi")
    assert dist.get_backend_config(dist.new_group(backend="nccl")) == "cuda:nccl"
    assert dist.get_backend(dist.new_group(backend="densecoll")) == "densecoll"

    last = dist.new_group([1], backend="gloo")
    if dist.get_rank() == 1:
        assert collectives.info(last).hosts == ((0,),)
    else:
        assert last == dist.GroupMember.NON_GROUP_MEMBER

    # Our own transport over gloo, and options of either kind.
    over_gloo = dist.new_group(backend="gloo", pg_options=collectives.Options(cpu="gloo"))
    assert collectives.info(over_gloo).cpu.transport == "gloo"
    check_sum(over_gloo)
    check_sum(dist.new_group(backend="gloo", pg_options=dist.ProcessGroupGloo._Options()))
    if dist.is_nccl_available():
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        check_sum(dist.new_group(backend="nccl", pg_options=options))

    collectives.replace("nccl")
    assert backend_for("cpu", dist.new_group(backend="gloo")) == "gloo"
    mixed = dist.new_group(backend=BOTH)
    assert (backend_for("cpu", mixed), backend_for("cuda", mixed)) == ("gloo", "densecoll")
    assert dist.get_backend(mixed) == BOTH
    check_sum(mixed)
    collectives.replace([])
    assert backend_for("cpu", dist.new_group()) == "gloo"
    x = torch.ones(2, requires_grad=True)  # A group that exists keeps all that it had.
    torch.distributed.nn.functional._all_gather_base(torch.empty(4), x, over_gloo).sum().backward()
    assert x.grad.tolist() == [2, 2]
    dist.destroy_process_group()


def test_each_name_gets_densecoll_and_keeps_its_name():
    output = Plain().run(2, *job(asks_for_each_name)).check()
    assert output.count("densecoll: replacing nccl, gloo, mpi (collectives.replace)\n") == 1


def uses_what_goes_by_the_name(backend):
    from torch.distributed.nn.functional import _all_gather_base

    collectives.replace("nccl,gloo")
    dist.init_process_group(backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    assert backend_for("cpu") == "densecoll"
    assert dist.get_backend() == dist.get_backend(dist.new_group()) == (backend or "undefined")

    for group in (None, dist.new_group(backend="densecoll")):
        x = ramp(rank, 3, 5).requires_grad_()
        gathered = _all_gather_base(torch.empty(3 * size, 5), x, group)
        assert torch.equal(gathered, torch.cat([ramp(r, 3, 5) for r in range(size)]))
        gathered.backward(ramp(rank, 5, 3 * size).t())
        assert torch.equal(x.grad, ramp_sum(range(size), 5, 3 * size).t().split(3)[rank])

    # For "nccl", the profiler and torch's log of errors ask for NCCL's version.
    with torch.profiler.profile(), pytest.raises(TypeError, match="Tensor"):
        dist.all_reduce("no tensor")

    side, slow = dist.new_group(backend="gloo"), dist.new_group(backend="gloo")
    dist.monitored_barrier(side)
    c10d._set_pg_timeout(timedelta(seconds=0.1), slow)
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"[Rr]ank 1"):
            dist.monitored_barrier(side, timedelta(seconds=0.1))
        with pytest.raises(RuntimeError, match=" timeout "):
            dist.barrier(slow)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["gloo", "nccl", BOTH, None])
def test_code_that_goes_by_the_name(backend):
    Plain().run(2, *job(uses_what_goes_by_the_name, backend), preload=launch.SLOW_IMPORTS).check()


def gathers_by_name_alone():
    from torch.distributed.nn.functional import _all_gather_base

    dist.init_process_group("densecoll")
    x = ramp(0, 3).requires_grad_()
    with pytest.raises(RuntimeError, match="Backend not supported"):
        _all_gather_base(torch.empty(3), x).sum().backward()
    collectives.all_gather(x).backward(ramp(1, 3))
    assert torch.equal(x.grad, ramp(1, 3))


def test_all_gather_base_without_replacement_is_as_the_docs_list_it():
    launch.run([*launch.forked_python(), *job(gathers_by_name_alone)]).check()


def starts_with(backend):
    collectives.replace("gloo", "mpi")
    assert dist.is_mpi_available() and dist.is_backend_available("mpi")
    for _ in range(2):
        dist.init_process_group(backend)
        assert backend_for("cpu") == "densecoll" and dist.get_backend() == backend
        check_sum()
        check_sum(dist.new_group())
        say(f"rank {dist.get_rank()} of {dist.get_world_size()}")
        dist.destroy_process_group()


def test_mpi_takes_its_ranks_from_the_launcher(mpi):
    output = mpi.run(2, *job(starts_with, "mpi")).check()
    assert output.count("rank 0 of 2") == output.count("rank 1 of 2") == 2


@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_a_program_without_a_launcher_is_one_rank(backend):
    output = launch.run([*launch.forked_python(), *job(starts_with, backend)]).check()
    assert output.count("rank 0 of 1") == 2


def asks_for_nccl(backend):
    device.install()
    torch.cuda.set_device(device.here())
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    collectives.replace("nccl", "gloo")
    maker = "create_bound" if nccl2_factory() else "create_lazy"
    with mock.patch.object(_nccl, maker, wraps=getattr(_nccl, maker)) as create:
        dist.init_process_group(backend, pg_options=options, device_id=device.here())
        assert create.call_args.args[2].is_high_priority_stream
        assert (dist.get_backend(), dist.group.WORLD.name()) == (backend or "nccl", "nccl")
        side = dist.new_group(backend="gloo")
        dist.monitored_barrier(side)
        dist.barrier(side)
        assert create.call_count == 1 and collectives.info(side).cuda is None
    with mock.patch("torch.distributed.device_mesh.new_group", wraps=dist.new_group) as new_group:
        split = dist.DeviceMesh("cuda", [[0], [1]]).get_group(0)
    assert not new_group.called
    for group in (dist.group.WORLD, split, dist.new_group(), dist.new_group(backend="nccl")):
        check_sum(group, device.mirrored(dist.all_reduce))
        assert collectives.info(group).cuda.transport == group.name() == "nccl"
    assert dist.get_backend(split) == dist.get_backend()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["nccl", BOTH, None])
def test_nccl_on_the_device(device_env, backend):
    env = {**device_env, "DENSECOLL_CUDA": "nccl"}
    Plain().run(2, *job(asks_for_nccl, backend), env=env).check()


def in_a_new_python(program, value):
    return launch.run([sys.executable, "-c", program], {"DENSECOLL_REPLACE": value})


def test_an_empty_variable_leaves_torch_alone():
    program = (
        "import sys, torch; c10d = torch.distributed.distributed_c10d;"
        "print(hasattr(c10d._new_process_group_helper, '__wrapped__'),"
        "{'collectives', 'torch.distributed.nn'} & sys.modules.keys())"
    )
    assert in_a_new_python(program, "").check().endswith("False set()\n")


def test_a_bad_variable_is_raised_when_a_group_is_made():
    program = (
        "import collectives, torch.distributed as dist; print('imported', flush=True);"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"
    )
    ended = in_a_new_python(program, "nccl,glue")
    assert ended.status == 1 and "imported\n" in ended.output
    assert "DENSECOLL_REPLACE is 'nccl,glue', but must list any of nccl, gloo" in ended.output


def starts_the_benchmark():
    from collectives import cli
    from collectives.bench import ranks

    def run(*_):
        assert "DENSECOLL_REPLACE" not in os.environ  # For the ranks that it starts.
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        say("compared with", backend_for("cpu"))

    collectives.replace("gloo")
    with mock.patch.object(ranks, "run", run):
        cli.main(["bench", "-N", "2", "--compare", "gloo"])


def test_the_benchmark_compares_with_the_real_gloo():
    command = [*launch.forked_python(), *job(starts_the_benchmark)]
    assert "compared with gloo" in launch.run(command, {"DENSECOLL_REPLACE": "gloo"}).check()


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (["gloo", "nccl"], ("nccl", "gloo")),
        ([" MPI, gloo,"], ("gloo", "mpi")),
        ([{"nccl"}], ("nccl",)),
        ([[]], ()),
        (["off"], ()),
    ],
)
def test_ways_to_name_the_backends(arguments, names):
    with mock.patch.object(_replace, "start") as start:
        collectives.replace(*arguments)
    assert start.call_args.args[0] == names


@pytest.mark.parametrize(
    ("argument", "error"),
    [("ucc", ValueError), ("1", ValueError), (None, TypeError), (["gloo", 2], TypeError)],
)
def test_bad_arguments(argument, error):
    with pytest.raises(error, match=r"densecoll: .*replace\(\).*nccl"):
        collectives.replace(argument)


@pytest.mark.parametrize("version", ["2.16.0", "3.13.0"])
def test_a_torch_with_other_internals_is_refused(version):
    with (
        mock.patch.object(torch, "__version__", version),
        pytest.raises(RuntimeError, match=r"cannot replace a backend in torch .* 2\.11 to 2\.15"),
    ):
        _torch.check_replaceable()


@pytest.mark.parametrize(
    ("program", "backend"),
    [
        ("import torch", "densecoll"),
        ("import collectives", "densecoll"),
        ("os.environ['TORCH_DEVICE_BACKEND_AUTOLOAD'] = '0'; import collectives", "densecoll"),
        (
            "value = os.environ.pop('DENSECOLL_REPLACE'); import torch;"
            "os.environ['DENSECOLL_REPLACE'] = value; import collectives",
            "gloo",
        ),
    ],
    ids=["torch", "the package", "without autoloading", "set too late"],
)
def test_the_first_import_reads_the_variable(program, backend):
    use = (
        "import torch; d = torch.distributed;"
        "d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1);"
        "print(d.group.WORLD._get_backend(torch.device('cpu')).name())"
    )
    assert in_a_new_python(f"import os; {program}; {use}", "gloo").check().split()[-1] == backend


def test_the_doctor_knows_the_variable(monkeypatch):
    def findings(value):
        monkeypatch.setenv("DENSECOLL_REPLACE", value)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with settings.without_mistakes() as (_, found):
                return [(finding.problem, finding.text) for finding in found]

    ((is_problem, text),) = findings("nccl,gloo")
    assert not is_problem and "DENSECOLL_REPLACE=nccl,gloo" in text
    is_problem, text = findings("ucc")[1]
    assert is_problem and "must list any of nccl, gloo and mpi" in text
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    assert install._registration().problem
    monkeypatch.setenv("DENSECOLL_REPLACES", "gloo")
    assert "Did you mean DENSECOLL_REPLACE?" in _settings.unknown_variables()[0]
