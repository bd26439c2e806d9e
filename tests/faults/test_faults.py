"""Ranks that die, stop or leave, in fresh processes. Few of these jobs could end by a timeout."""

import re

import pytest

from support import faults, programs
from support.launch import Plain, free_port, job

each_transport = pytest.mark.parametrize(
    "launcher", [Plain("shm"), Plain("gloo")], ids=["shm", "gloo"]
)


@each_transport
def test_rank_that_exits_gives_the_others_an_error(launcher):
    ended = launcher.run(2, *job(programs.one_rank_fails, "exit 0"))
    assert "rank 1 destroyed the group or exited" in ended.output


@each_transport
def test_killed_rank_is_named(launcher):
    output = launcher.run(3, *job(faults.killed_inside_a_transfer)).output
    named = {"shm": "rank 1 was killed", "gloo": "rank 1 destroyed the group or exited"}
    assert output.count(named[launcher.name]) == 2, output


@each_transport
def test_killed_rank_is_named_to_those_with_messages_for_it_or_from_it(launcher):
    output = launcher.run(3, *job(programs.killed_inside_a_message)).output
    named = {"shm": "rank 1 was killed", "gloo": "rank 1 destroyed the group or exited"}
    for call in ("send to", "recv from"):
        assert re.search(f"{call} rank 1 .*{named[launcher.name]}", output), output


@each_transport
def test_rank_that_leaves_is_missed_even_if_its_child_lives(launcher):
    output = launcher.run(2, *job(programs.leaves_while_its_child_lives)).check()
    assert "rank 0 destroyed the group or exited" in output


@each_transport
def test_abort_stops_a_transfer_that_is_moving(launcher):
    output = launcher.run(2, *job(programs.aborts_a_transfer_that_is_moving)).check()
    assert output.count("stopped early") == 2


def test_killed_rank_is_not_hidden_by_a_late_one():
    output = Plain("shm").run(3, *job(faults.killed_while_another_is_late)).output
    assert re.search("rank 0 after .* barrier #2 .*: rank 2 was killed", output), output


@each_transport
def test_stopped_rank_gives_the_timeout_and_no_late_write(launcher):
    output = launcher.run(3, *job(faults.stopped_inside_a_transfer)).check()
    for rank in (0, 2):
        named = f"rank {rank} after .* timeout of 1 s on rank .: rank 1 arrived, and then stopped"
        assert re.search(named, output), output


def test_rank_that_waits_for_the_stopped_one_is_not_blamed():
    output = Plain("shm").run(3, *job(faults.stopped_while_the_root_awaits_its_read)).check()
    assert set(re.findall(r"on rank .: (ranks? [-\d, ]+) (?:never )?arrived", output)) == {"rank 2"}


@pytest.mark.parametrize("kind", ["broadcast", "ring"])
def test_gloo_names_a_rank_that_is_killed_with_a_chunk_in_flight(kind):
    output = Plain("gloo").run(3, *job(faults.killed_inside_large_transfers, kind)).output
    assert "rank 1 destroyed the group or exited" in output, output


def test_ctrl_c_interrupts_making_a_group():
    assert Plain().run(2, *job(faults.interrupted_in_new_group)).check() == "interrupted\n"


@pytest.mark.parametrize("transport", ["shm", "gloo", "mpi"])
def test_rank_that_leaves_is_missed_in_making_a_group(any_mpi, transport):
    ended = any_mpi.run(2, *job(faults.leaves_before_a_new_group), env={"DENSECOLL_CPU": transport})
    assert ended.status != 0 and "rank 1 destroyed the group or exited" in ended.output


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("raise", "the cause"),
        ("exit 3", "MPI rank 1 is exiting with status 3"),
        ("exit 0", "rank 1 destroyed the group or exited"),
    ],
)
def test_rank_that_leaves_ends_the_job(mpi, how, cause):
    ended = mpi.run(2, *job(programs.one_rank_fails, how))
    assert ended.status != 0 and cause in ended.output


def test_caught_timeout_exits_normally(mpi):
    assert " timeout of 2 s " in mpi.run(3, *job(programs.timeout_is_caught)).check()


@pytest.mark.parametrize("fixed_port", [False, True])
def test_rank_that_raises_before_joining_ends_a_job_of_hydras(named_mpi, fixed_port):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()} if fixed_port else {}
    ended = named_mpi("mpich").run(2, *job(faults.raises_before_joining), env=env)
    assert ended.status != 0
    assert "the cause" in ended.output and "1 of the 2 on its host exited" in ended.output


@pytest.mark.parametrize("joined", [False, True])
def test_exception_ends_the_job_if_mpi4py_started_mpi(any_mpi, joined):
    ended = any_mpi.run(2, *job(faults.raises_after_mpi4py_started_mpi, joined))
    assert ended.status != 0
    assert "the cause" in ended.output and "MPI rank 1 raised an exception" in ended.output


def test_receive_that_mpi_has_not_matched_is_cancelled(mpi):
    output = mpi.run(2, *job(faults.sender_stops_after_its_request)).check()
    assert re.search("rank 0 after .*recv from rank 1 .*timeout of 300 ms", output), output
    assert "survived with [0.0]" in output, output


def test_timeout_inside_mpi_ends_the_job(mpi):
    ended = mpi.run(2, *job(faults.stopped_inside_mpi, "timeout"))
    assert ended.status != 0
    assert re.search(r"all_reduce #1 .* timeout of 2 s inside MPI", ended.output)


@pytest.mark.parametrize(
    ("how", "cause"),
    [("wait", "timeout of 300 ms on rank 0"), ("Ctrl-C", "rank 0 was interrupted by Ctrl-C")],
)
def test_giving_up_inside_mpi_ends_the_job(any_mpi, how, cause):
    ended = any_mpi.run(2, *job(faults.stopped_inside_mpi, how))
    assert ended.status != 0 and f"{cause}. MPI holds the tensors" in ended.output


@pytest.mark.parametrize(
    ("others", "cause"),
    [("wait", "rank 1 destroyed the group or exited"), ("compute", "waiting in os._exit(0)")],
)
def test_os_exit_on_one_rank_is_no_success(named_mpi, others, cause):
    ended = named_mpi("mpich").run(2, *job(faults.calls_os_exit, others))
    assert ended.status != 0 and cause in ended.output


def test_os_exit_on_all_ranks_is_a_success(mpi):
    assert "was not killed" in mpi.run(2, *job(faults.calls_os_exit, "do so too")).check()
