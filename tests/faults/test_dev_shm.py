"""/dev/shm: a job that fails leaves nothing there, and the doctor checks the room for MPI."""

import mmap
import re
import sys
import tempfile

import pytest

from collectives._bootstrap import _launchers
from collectives.doctor import alone, dev_shm
from support import faults, launch, programs
from test_doctor import DOCTOR, is_one_report, says


def run_with_dev_shm(size, command):
    """Runs a job with an empty /dev/shm of its own, and then lists what is left there."""
    script = (
        f'mount -t tmpfs -o size={size} tmpfs /dev/shm && "$@"; echo "$?, left:" $(ls /dev/shm)'
    )
    output = launch.run(["unshare", "--mount", "sh", "-c", script, "sh", *command]).check()
    status, left = output.splitlines()[-1].split(", left:")
    return launch.Ended(int(status), output), left.split()


@pytest.mark.parametrize(
    ("program", "other_rank", "cause"),
    [
        (launch.job(programs.one_rank_fails, "exit 3"), None, "is exiting with status 3"),
        (launch.job(programs.start, 2), ["sleep", "80"], "MPI_Init, which needs every rank"),
        (launch.job(programs.start), ["true"], "1 of the 2 on its host exited"),
        ([*DOCTOR, "--timeout", "1"], ["sleep", "80"], "did not end within 2 s"),
    ],
    ids=["exit", "timeout in MPI_Init", "rank gone in MPI_Init", "doctor"],
)
def test_job_that_we_end_leaves_nothing(namespaces, named_mpi, program, other_rank, cause):
    # Ranks that do not know their job's name meet over MPI.
    unnamed = "from collectives._bootstrap import _launchers; _launchers.job_id = lambda _: None"
    rank = [*launch.forked_python(), "-c", f"{unnamed}; {program[1]}", *program[2:]]
    command = [*named_mpi("mpich").command(1), *rank, ":", "-n", "1", *(other_rank or rank)]
    ended, left = run_with_dev_shm("64m", command)
    assert ended.status != 0 and cause in ended.output, ended.output
    assert left == []


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_killed_rank_leaves_nothing(namespaces, transport):
    rank = [*launch.forked_python(), *launch.job(faults.killed_inside_a_transfer)]
    command = ["env", f"DENSECOLL_CPU={transport}", *launch.Plain().command(2), *rank]
    ended, left = run_with_dev_shm("64m", command)
    assert ended.status != 0 and "DistBackendError" in ended.output, ended.output
    assert left == []


def test_doctor_reports_a_shortage_before_mpi_dies_of_it(namespaces, named_mpi):
    # The other rank ends by itself: Hydra does not end a job for a rank that never started MPI.
    command = [*named_mpi("mpich").command(1), sys.executable, *DOCTOR, ":", "-n", "1", "true"]
    ended, left = run_with_dev_shm("1m", command)
    assert ended.status == 1 and is_one_report(ended.output, "1 problem found."), ended.output
    assert says(ended.output, "/dev/shm", "PROBLEM: 1.0 MiB is free, .* 12 MiB .*--shm-size")
    assert left == []


def test_doctor_alone_does_not_start_mpi_without_room(monkeypatch):
    monkeypatch.setattr(alone.mpi, "library", lambda values: None)
    monkeypatch.setattr(alone.mpi, "mpirun", lambda *_: None)
    monkeypatch.setattr(alone._libmpi, "already_loaded", lambda: True)
    monkeypatch.setattr(alone.mpi, "running", lambda *_: ["started"])
    monkeypatch.setattr(dev_shm, "_free_mib", lambda: 64)
    *_, room, last = alone.try_mpi(1)
    assert not room.problem and "with 10 ranks" in room.text and last == "started"
    monkeypatch.setattr(dev_shm, "_free_mib", lambda: 11)
    *_, room = alone.try_mpi(1)
    assert room.problem and "11.0 MiB is free" in room.text


def test_room_that_the_jobs_own_ranks_have_taken_is_no_shortage(monkeypatch):
    env = {"PMI_RANK": "0", "PMI_SIZE": "16", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "8"}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    launcher = _launchers.detect()
    monkeypatch.setattr(dev_shm, "_free_mib", lambda: 30)
    monkeypatch.setattr(dev_shm, "_MPI_FILE", re.compile(rb" /dev/shm/stand_in_"))
    assert "48 MiB there for 8 ranks" in dev_shm.in_a_job(launcher).text
    with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="stand_in_") as file:
        file.truncate(1)
        with mmap.mmap(file.fileno(), 1):
            assert not dev_shm.in_a_job(launcher).problem
