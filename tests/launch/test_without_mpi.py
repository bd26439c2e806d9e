"""Starting and ending jobs that no MPI launched, in fresh processes."""

import pytest

from support import launch, programs
from support.launch import Plain, free_port, job

each_transport = pytest.mark.parametrize(
    "launcher", [Plain("shm"), Plain("gloo")], ids=["shm", "gloo"]
)


def python(*arguments, env=None):
    return launch.run([*launch.forked_python(), *arguments], env)


def test_torchrun():
    output = python(*launch.torchrun(2), *job(programs.says_its_transport)).check()
    assert output.count("shm, no MPI") == 2 and "all ranks are on one host" in output


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_spawn(scheme, tmp_path):
    address = {"tcp": f"tcp://127.0.0.1:{free_port()}", "file": f"file://{tmp_path}/store"}[scheme]
    assert python(*job(programs.spawns, address)).check().count("shm, no MPI") == 2


def test_single_plain_process():
    assert "shm, no MPI" in python(*job(programs.says_its_transport)).check()


@pytest.mark.parametrize(
    ("backend", "env"),
    [("gloo", {}), ("densecoll", {"WORLD_SIZE": "2"}), ("densecoll", {"LOCAL_RANK": "1"})],
)
def test_torch_raises_as_usual_unless_a_densecoll_process_is_alone(backend, env):
    ended = python(
        "-c", f"import torch.distributed as d; d.init_process_group({backend!r})", env=env
    )
    assert "environment variable RANK expected, but not set" in ended.output.splitlines()[-1]


@pytest.mark.parametrize("sign", ["PMI_ID", "FLUX_TASK_RANK"])
def test_a_rank_of_an_unknown_launcher_does_not_train_alone(sign):
    ended = python(*job(programs.says_its_transport), env={sign: "0"})
    assert ended.status != 0 and f"{sign} is set, but the launcher has not said" in ended.output


def test_srun_with_no_mpi():
    step = 'SLURM_PROCID=$RANK SLURM_LOCALID=$RANK SLURM_STEP_NUM_TASKS=2 exec env -u RANK "$@"'
    srun = Plain(prefixes=[["sh", "-c", step, "sh"]] * 2)
    assert srun.run(2, *job(programs.says_its_transport)).check().count("shm, no MPI") == 2


def test_forced_mpi_is_an_error():
    ended = Plain("mpi").run(2, *job(programs.says_its_transport))
    assert ended.output.count("DENSECOLL_CPU=mpi cannot work: the ranks must be started") == 2


def test_shared_memory_that_cannot_be_had_gives_gloo_and_a_warning():
    output = Plain().run(2, *job(programs.without_room_for_files)).check()
    assert output.count("gloo, no MPI") == 2
    assert "UserWarning: densecoll: using gloo, and not shm, since rank 0 failed: cannot" in output
    ended = Plain("shm").run(2, *job(programs.without_room_for_files))
    assert ended.output.count("DENSECOLL_CPU=shm cannot work: rank 0 failed") == 2


@each_transport
def test_default_group_can_be_made_again(launcher):
    python(*launch.torchrun(2), *job(programs.restarts), env=launcher.env).check()


@each_transport
def test_exit_with_work_pending(launcher):
    output = launcher.run(2, *job(programs.ends_with_work_pending)).check()
    assert sorted(output.splitlines()) == ["received 0", "received 1", "sum 2", "sum 2"]


@each_transport
def test_forked_children_disturb_nothing(launcher):
    assert launcher.run(2, *job(programs.forks)).check().count("was forked from") == 4
    launcher.run(2, *job(programs.loads_data_in_workers)).check()


def test_a_send_that_has_returned_survives_its_process():
    Plain("gloo").run(2, *job(programs.sends_and_ends_abruptly)).check()


def test_rank_0_may_leave_with_the_store_as_soon_as_it_has_joined():
    Plain().run(4, *job(programs.leaves_at_once)).check()


def test_torchrun_recovers_from_a_crash_before_joining():
    module, *flags = launch.torchrun(2)[1:]
    program = job(programs.crashes_before_joining_once)
    assert python("-m", module, "--max-restarts=1", *flags, *program).check().count("shm, no") == 2


def test_gloo_that_fails_on_one_rank_raises_on_all():
    launcher = Plain("gloo", [[], ["env", "GLOO_SOCKET_IFNAME=absent"]])
    output = launcher.run(2, *job(programs.says_its_transport)).output
    assert output.count("DENSECOLL_CPU=gloo cannot work: rank 1 failed") == 2
