"""What a launcher's job gets without MPI, and what happens where MPI cannot start."""

import os
import re
import shlex
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import collectives
from collectives._bootstrap import _launchers, _meeting
from support import launch, programs
from support.launch import Plain, job
from support.pool import eventually
from support.programs import say

AUTO = {"DENSECOLL_CPU": ""}
VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
STEP = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_ID": "0"}
_TASK = 'SLURM_PROCID=$RANK SLURM_LOCALID=$RANK SLURM_JOB_ID=$MASTER_PORT exec "$@"'


def test_programs_of_one_launch_use_mpi_only_if_they_need_it(named_mpi):
    program = shlex.join([*launch.forked_python(), *job(programs.says_its_transport)])
    closing = [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]
    wrapped = f"{shlex.join(closing)} {program}"
    needy = [f"DENSECOLL_CPU=mpi {each}" for each in (wrapped, program, program)]
    script = "; ".join([wrapped, program, *needy, f"DENSECOLL_HOST_ID=$PMI_RANK {program}"])
    output = launch.run([*named_mpi("mpich").command(2), "sh", "-c", script]).check()
    transports = re.findall(r"^(\w+), (?:no MPI|MPI loaded)$", output, re.MULTILINE)
    assert sorted(transports) == ["gloo"] * 2 + ["mpi"] * 2 + ["shm"] * 4, output
    assert output.count("shm, no MPI") == 4
    assert len(re.findall(r"mpi cannot work: .*\(PMI_FD\) is closed.*-pmi-port", output)) == 4


def says_its_variables(mpi4py_is_first):
    if mpi4py_is_first:
        from mpi4py import MPI  # noqa: F401
    programs.start()
    programs.check_sum(dist.new_group(pg_options=collectives.Options(cpu="mpi")))
    say(*map(os.environ.get, VARIABLES))


@pytest.mark.parametrize("mpi4py_is_first", [False, True])
def test_pmi_port(named_mpi, mpi4py_is_first):
    program = [*launch.forked_python(), *job(says_its_variables, mpi4py_is_first)]
    output = launch.run([*named_mpi("mpich").command(2), "-pmi-port", *program]).check()
    assert sorted(output.splitlines()) == ["0 2 0 2", "1 2 1 2"]


def rank_1_leaves_first(abruptly):
    if programs.start() == 1:
        os._exit(0) if abruptly else sys.exit()
    time.sleep(1)
    say("rank 0 was not killed")


@pytest.mark.parametrize("abruptly", [False, True])
def test_pmi_port_lets_a_rank_without_mpi_leave(named_mpi, abruptly):
    program = [*launch.forked_python(), *job(rank_1_leaves_first, abruptly)]
    assert (
        "not killed" in launch.run([*named_mpi("mpich").command(2), "-pmi-port", *program]).check()
    )


def test_importing_torch_gives_frameworks_their_variables():
    """The first three are those that a rank of an outer launch has exported."""
    outer = {"RANK": "5", "WORLD_SIZE": "6", "_DENSECOLL_EXPORTED": "RANK=5 WORLD_SIZE=6"}
    hydra = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
    env = outer | hydra | {"LOCAL_WORLD_SIZE": "9", "DENSECOLL_REPLACE": "nccl"}
    program = f"import os, torch; print(*map(os.environ.get, {VARIABLES}))"
    assert launch.run([sys.executable, "-c", program], env).check().endswith("3 4 1 9\n")


@pytest.mark.parametrize(
    ("env", "warns"),
    [
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_LOCALID": "0"}, False),
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, True),
        ({"PALS_RANKID": "0"}, True),
    ],
)
def test_frameworks_get_no_local_rank_alone_or_from_a_silent_launcher(
    env, warns, monkeypatch, capsys
):
    monkeypatch.setattr(os, "environ", env := dict(env))
    monkeypatch.setattr(_launchers.detect, "__defaults__", (env,))
    _launchers.export_for_frameworks()
    assert "LOCAL_RANK" not in env and ("may train alone" in capsys.readouterr().err) == warns


def one_rank_is_late(late, log):
    if (os.environ.get("PMI_RANK") or os.environ["SLURM_PROCID"]) == str(late):
        eventually(lambda: os.path.exists(log) and "has waited" in Path(log).read_text())
    else:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    programs.start(pg_options=collectives.Options(warn_after=0.3))


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("launcher", ["mpirun", "srun with torch's variables"])
def test_a_rank_that_is_late_to_join_is_named(named_mpi, launcher, late, tmp_path):
    program = job(one_rank_is_late, late, str(tmp_path / "log"))
    if launcher == "mpirun":
        named_mpi("mpich").run(2, *program, env=AUTO).check()
    else:
        Plain(prefixes=[["sh", "-c", _TASK, "sh"]] * 2).run(2, *program, env=STEP).check()
    assert f"has waited 0.3 s for rank {late}." in (tmp_path / "log").read_text()


def test_a_rank_that_fails_ends_a_job_of_hydras_that_has_no_mpi(named_mpi):
    ended = named_mpi("mpich").run(2, *job(programs.one_rank_fails, "exit 3"), env=AUTO, timeout=60)
    assert ended.status != 0 and "MPI rank" not in ended.output


def splits_off_a_group_with_mpi():
    rank = programs.start()
    options = collectives.Options(cpu="mpi")
    group = dist.group.WORLD.split_group([0, 2], opts=options, group_name="split")
    assert (group is None) == (rank == 1)
    if group is not None:
        total = torch.tensor([rank + 1])
        group.allreduce(total).wait()
        say(collectives.info(group).cpu.transport, total.item())


def test_a_split_that_asks_for_mpi_starts_it_on_all_ranks(any_mpi):
    assert any_mpi.run(3, *job(splits_off_a_group_with_mpi), env=AUTO).check() == "mpi 4\n" * 2


def test_ranks_that_inherit_one_rank_variable_are_told(named_mpi):
    ended = named_mpi("mpich").run(2, *job(programs.start), env=AUTO | {"RANK": "0"})
    assert ended.status != 0 and "processes claim RANK=0. Unset it" in ended.output


def test_store_outlives_rank_0s_program_without_mpi(any_mpi):
    any_mpi.run(3, *job(programs.rank_0_finishes_first), env=AUTO).check()


def test_ranks_pass_over_a_port_that_another_job_has(monkeypatch):
    monkeypatch.setattr(_meeting.zlib, "crc32", lambda _: os.getpid())

    def meet(name, is_first):
        return _meeting.by_name(name, [_meeting.LOOPBACK], is_first, 2, timedelta(seconds=20))

    firsts = {name: meet(name, True) for name in ("other", "own")}
    assert [meet(name, False).port for name in ("own", "other")] == [
        firsts[name].port for name in ("own", "other")
    ]


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[07-09,12],cpu1", "gpu07"), ("a,b[1-2]", "a"), ("r[1,3]n[2-4]", "r1n2")],
)
def test_the_first_of_slurms_nodes(monkeypatch, nodes, first):
    monkeypatch.setattr(_launchers._hosts, "resolve", lambda name: ["an address"])
    monkeypatch.setenv("SLURM_STEP_NODELIST", nodes)
    step = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0"}
    assert _launchers.first_hosts(_launchers.detect(step)) == [first]


def test_mpich_under_pmix_is_left_alone_unless_it_is_needed(named_mpi):
    task = "DENSECOLL_HOST_ID=$RANK PMIX_RANK=$RANK " + _TASK
    srun = Plain(prefixes=[["sh", "-c", task, "sh"]] * 2)
    env = STEP | {"PMIX_NAMESPACE": "step", "DENSECOLL_LIBMPI": str(named_mpi("mpich").library)}
    output = srun.run(2, *job(programs.says_its_transport), env=env).check()
    assert output.count("cpu: gloo") == output.count("lacks PMIx") == 2 and "Warning" not in output
    ended = srun.run(2, *job(programs.start), env=env | {"DENSECOLL_CPU": "mpi"})
    assert len(re.findall("mpi cannot work: .*lacks PMIx.*--mpi=pmi2", ended.output)) == 2
