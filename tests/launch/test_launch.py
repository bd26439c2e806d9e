"""Starting and ending jobs under MPI, in fresh processes."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch.distributed as dist

import collectives
from support import launch, programs
from support.launch import ROOT, TESTS, free_port, job


def mpi4py_environment(mpi, tmp_path):
    """What mpi4py's wheel needs to find this MPI by itself."""
    env = {"MPI4PY_LIBMPI": str(mpi.library)}
    if mpi.name == "mvapich":
        (tmp_path / "libmpi.so.12").symlink_to(mpi.library)
        env["LD_LIBRARY_PATH"] = f"{tmp_path}:{mpi.library.parent}"
    return env


def test_example(mpi):
    """Importing does not depend on the MPI, so only MPICH's ranks are fresh."""
    example = ROOT / "examples" / "channels_last.py"
    output = mpi.run(3, example, fresh=mpi.name == "mpich").check()
    assert output.count(": 0 wrong of") == 2
    assert len(output.splitlines()) == 2, "MPI or torch printed something"


def test_bare_mpirun_sets_local_rank(mpi):
    output = mpi.run(2, *job(programs.plain)).check()
    assert sorted(output.splitlines()) == ["rank 0 local 0", "rank 1 local 1"]


def test_users_own_variables_are_kept(any_mpi):
    env = {"LOCAL_RANK": "7", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    assert any_mpi.run(2, *job(programs.plain), env=env).check().count("local 7") == 2


@pytest.mark.parametrize("fixed_port", [False, True])
def test_one_host_listens_on_loopback_only(any_mpi, fixed_port):
    """With a fixed port and gloo, MPI is not started, and so the listeners are ours and gloo's."""
    gloo = {"DENSECOLL_CPU": "gloo", "GLOO_SOCKET_IFNAME": ""}
    env = {"MASTER_ADDR": "localhost", "MASTER_PORT": free_port(), **gloo} if fixed_port else {}
    lines = any_mpi.run(2, *job(programs.says_where_it_listens), env=env).check().splitlines()
    assert set(lines) == {"listening on 0100007F"} and len(lines) >= 1 + 2 * fixed_port


def test_store_is_at_master_addr_for_several_hosts(any_mpi):
    program = job(programs.on_hosts_of_different_names)
    any_mpi.run(2, *program, env={"MASTER_ADDR": "127.0.0.1"}).check()


def test_default_group_can_be_made_again(mpi):
    mpi.run(2, *job(programs.restarts)).check()


def test_default_group_can_be_made_again_on_a_fixed_port(any_mpi):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    any_mpi.run(2, *job(programs.restarts), env=env).check()


def test_torch_ranks_need_not_be_mpi_ranks(any_mpi, tmp_path):
    any_mpi.run(2, *job(programs.reversed_ranks, str(tmp_path / "store"))).check()


def test_default_group_of_another_backend(any_mpi):
    any_mpi.run(2, *job(programs.beside_gloo)).check()


def test_part_of_a_job_cannot_start_mpi(any_mpi, tmp_path):
    ended = any_mpi.run(2, *job(programs.part_of_the_job, str(tmp_path / "store")))
    assert ended.status != 0 and "starting MPI needs all 2 ranks" in ended.output


@pytest.mark.parametrize("order", ["before", "after", "finalized by the user"])
def test_shares_mpi_with_mpi4py(mpi, order, tmp_path):
    env = {} if order == "after" else mpi4py_environment(mpi, tmp_path)
    mpi.run(2, *job(programs.with_mpi4py, order), env=env).check()


def test_mpi_without_threads(any_mpi, tmp_path):
    any_mpi.run(
        2, *job(programs.single_threaded_mpi), env=mpi4py_environment(any_mpi, tmp_path)
    ).check()


def test_sender_without_threads_does_not_hold_up_other_messages(any_mpi, tmp_path):
    env = mpi4py_environment(any_mpi, tmp_path) | {"DENSECOLL_CPU": "mpi"}
    any_mpi.run(3, *job(programs.single_threaded_sender_goes_away), env=env).check()


@pytest.mark.parametrize(
    ("launcher", "library", "names"),
    [
        ("mpich", "openmpi", ["Hydra", "Open MPI"]),
        ("openmpi", "mpich", ["Open MPI", "MPICH"]),
        ("openmpi", "mvapich", ["Open MPI", "MVAPICH"]),
    ],
)
def test_launcher_and_library_must_match(named_mpi, launcher, library, names):
    file = named_mpi(library).library
    ended = named_mpi(launcher).run(2, *job(programs.plain), env={"DENSECOLL_LIBMPI": str(file)})
    assert ended.status != 0
    assert re.search(f"do not match.*{names[0]}.*{names[1]}.*{re.escape(str(file))}", ended.output)


def test_srun_whose_library_sees_one_rank(any_mpi):
    step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0"}
    env = {**step, "DENSECOLL_LIBMPI": str(any_mpi.library)}
    ended = launch.run([*launch.forked_python(), *job(programs.plain)], env)
    assert ended.status != 0
    assert re.search(r"srun started 2 ranks, but .* sees 1\. Give srun the --mpi=", ended.output)


def test_broken_library_beside_the_launcher_is_not_passed_over(named_mpi, tmp_path):
    mpirun = named_mpi("mpich").mpirun.resolve()
    for folder in ("bin", "lib"):
        (tmp_path / folder).mkdir()
    for program in (mpirun, mpirun.with_name("hydra_pmi_proxy")):
        shutil.copy(program, tmp_path / "bin")
    (tmp_path / "lib" / "libmpi.so.0").write_text("not a library")
    ended = launch.Mpi("mpich", tmp_path / "bin" / mpirun.name).run(1, *job(programs.plain))
    assert f"cannot load the MPI library {tmp_path}/lib/libmpi.so.0" in ended.output


def test_library_that_does_not_load(any_mpi):
    ended = any_mpi.run(1, *job(programs.plain), env={"DENSECOLL_LIBMPI": "/no/libmpi.so"})
    assert ended.status != 0 and "cannot load the MPI library /no/libmpi.so" in ended.output


def test_workers_of_torchrun_under_mpirun_are_not_ranks(any_mpi):
    program = [*launch.torchrun(2), *job(programs.says_its_transport)]
    ended = any_mpi.run(1, *program)
    assert ended.status != 0 and "must be started directly by mpirun" in ended.output
    assert any_mpi.run(1, *program, env={"DENSECOLL_CPU": ""}).check().count("shm, no MPI") == 2


@pytest.mark.parametrize("fixed_port", [False, True])
def test_one_host_takes_shm_and_subgroups_can_still_have_mpi(any_mpi, fixed_port):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()} if fixed_port else {}
    any_mpi.run(3, *job(programs.mpi_for_a_subgroup), env={**env, "DENSECOLL_CPU": ""}).check()


def test_other_backends_are_left_alone():
    output = launch.run([sys.executable, *job(programs.group_for_another_backend)]).check()
    assert "gloo []" in output


def test_store_outlives_rank_0s_program(any_mpi):
    any_mpi.run(3, *job(programs.rank_0_finishes_first)).check()


def test_exit_handler_that_runs_after_ours_can_use_the_group(any_mpi):
    program = (
        "import atexit;"
        "atexit.register(lambda: p.dist.barrier(async_op=True).wait() and p.say('ok'));"
        "import support.programs as p; p.start()"
    )
    assert any_mpi.run(2, "-c", program, fresh=True).check().split() == ["ok", "ok"]


def test_exit_with_work_pending(mpi):
    output = mpi.run(2, *job(programs.ends_with_work_pending)).check()
    assert sorted(output.splitlines()) == ["received 0", "received 1", "sum 2", "sum 2"]


def test_forked_child_disturbs_nothing(any_mpi):
    assert any_mpi.run(2, *job(programs.forks)).check().count("was forked from") == 4


def says_whether_mpich_yields():
    del os.environ["MPIR_CVAR_ENABLE_HEAVY_YIELD"]
    dist.init_process_group("densecoll", pg_options=collectives.Options(cpu="mpi"))
    programs.say("yields", os.environ.get("MPIR_CVAR_ENABLE_HEAVY_YIELD"))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize(("cores", "yields"), [(1, "1"), (2, "None")])
def test_mpich_yields_only_if_ranks_outnumber_the_launchers_cores(named_mpi, cores, yields):
    """Each rank is behind a shell that is bound to one core."""
    allowed = [str(core) for core in os.sched_getaffinity(0)]
    mpirun = ["taskset", "-c", ",".join(allowed[:cores]), *named_mpi("mpich").command(2)]
    shell = ["taskset", "-c", allowed[0], "sh", "-c", '"$@"; exit', "sh"]
    rank = [*launch.forked_python(), *job(says_whether_mpich_yields)]
    assert launch.run([*mpirun, *shell, *rank]).check().count(f"yields {yields}") == 2


def test_native_collectives_run_uncopied_where_they_meet_the_contract(any_mpi, tmp_path):
    tracer = tmp_path / "trace.so"
    source = TESTS / "native" / "trace_mpi.cpp"
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", tracer, "-ldl"], check=True)
    # One rank is traced, and the others are silent. Two ranks would exchange messages.
    program = [*launch.forked_python(), *job(programs.uses_each_native_collective)]
    traced = ["env", f"LD_PRELOAD={tracer}", *program]
    silent = ["sh", "-c", '"$@" >/dev/null', "sh", *program]
    output = launch.run(
        [*any_mpi.command(1), *traced, ":", "-n", "2", *silent], any_mpi.env
    ).check()
    calls = {name: rest for name, *rest in map(str.split, output.split("calling ")[1:])}
    images = calls["gather"][0]
    assert calls["gather"][1:] == ["MPI_Allgather", images]
    assert calls["scatter"][1] == "MPI_Reduce_scatter_block"
    assert calls["sum"][1:] == ["MPI_Allreduce", images]
    assert "MPI_Allreduce" not in calls["max"] + calls["half"]
