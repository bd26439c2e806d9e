"""The doctor as one rank of a launcher's job."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from collectives._bootstrap import _launchers, _rendezvous
from collectives._bootstrap._members import Members, Unavailable
from collectives._transports import _libmpi, _mpi
from collectives.doctor import dev_shm, mpi, ranks, settings, together
from collectives.doctor.report import Finding, Report, counted, problem

_MEETING_REMEDY = (
    "Run `densecoll doctor` on every rank, and see what the others print. Check that they can "
    "reach rank 0's host (MASTER_ADDR and MASTER_PORT, if set), or raise --timeout."
)
_TRYING = (
    "is tried next, if it can start. If the report ends here, MPI aborted: see its message, or do "
    "without it by setting DENSECOLL_CPU to shm or gloo"
)
_TESTING_REMEDY = "See what the other ranks print, try another DENSECOLL_CPU, or raise --timeout."


def run(report: Report, values: dict[str, Any], timeout: timedelta) -> int:
    library = mpi.library(values)
    report.add([library])
    is_needed = _rendezvous.meets_over_mpi() or settings.asking_for_mpi(values)
    if library.problem and is_needed:
        report.give_up()
    launcher = _launchers.detect()
    starts_mpi = launcher and _libmpi.already_loaded() and _may_start_mpi(launcher, values)
    if launcher and starts_mpi:
        room = dev_shm.in_a_job(launcher)
        report.add([room])
        if room.problem:
            report.give_up()
    members = _join(report, timeout)
    with _or_give_up(
        report, "checking the ranks together", together.limit(timeout), _TESTING_REMEDY
    ):
        _compare(report, members)
        if all(members.exchange(bool(starts_mpi))):
            report.add([Finding("MPI", _TRYING)])
            with contextlib.suppress(Unavailable):  # The line about the library has said why.
                _mpi.start_together(members, values)
        report.add(together.findings(members, values, timeout, launched=True))
    status = report.conclude()
    with _or_give_up(report, "ending the job", 2 * timeout, _TESTING_REMEDY):
        _leave(members)
    return status


def _may_start_mpi(launcher: _launchers.Launcher, values: dict[str, Any]) -> bool:
    """Whether the doctor starts MPI. Under mpirun it tries that even if the job would not."""
    if _rendezvous.meets_over_mpi() or settings.asking_for_mpi(values):
        return True
    if launcher.kind.name == "srun":
        takes_shm = _launchers.on_one_host(launcher) and values["reduce"] != "native"
        return values["cpu"] == "auto" and launcher.speaks_pmi and not takes_shm
    return bool(values["cpu"] == "auto")


def _join(report: Report, timeout: timedelta) -> Members:
    how = "at a store on rank 0's host, without MPI"
    if _rendezvous.meets_over_mpi():
        how = (
            "over MPI. If the report ends here, MPI aborted: see its message, or do without it by "
            "setting MASTER_ADDR, MASTER_PORT and DENSECOLL_CPU=gloo"
        )
    report.add([Finding("meeting", how)])
    with _or_give_up(report, "meeting the other ranks", 2 * timeout, _MEETING_REMEDY):
        return ranks.meet(timeout)


def _compare(report: Report, members: Members) -> None:
    differences = [found for found in ranks.pooled(members, report.findings) if found.ranks]
    verdict = "differ in this:" if differences else "all found the above"
    where = f"{members.size} on {counted(len(members.hosts), 'host')}"
    report.add([Finding("ranks", f"{where}, which {verdict}"), *differences])


def _leave(members: Members) -> None:
    """A launcher ends the job when one rank exits with 1, so all wait for the report."""
    members.exchange(None)
    members.publish(None)
    if members.rank == 0:  # Rank 0 may host the store.
        members.collect(range(members.size))
    # Otherwise that status would make each rank abort, and bury the report in MPI's messages.
    if (library := _libmpi.already_loaded()) and library.initialized:
        ctypes.CDLL(library.path).MPI_Finalize()


@contextlib.contextmanager
def _or_give_up(report: Report, doing: str, limit: timedelta, remedy: str) -> Iterator[None]:
    """Ends the report and the process if the block fails, or overruns in a call that is stuck."""
    ending = threading.Lock()

    def give_up(what: str) -> None:
        with ending:
            report.add([problem("ranks", what, remedy)])
            report.give_up()

    seconds = limit.total_seconds()
    timer = threading.Timer(seconds, give_up, [f"{doing} did not end within {seconds:g} s."])
    timer.start()
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        give_up(f"{doing} failed: {str(error).removeprefix('densecoll: ')}")
    finally:
        timer.cancel()
        timer.join()  # If it has fired, its verdict stands.
