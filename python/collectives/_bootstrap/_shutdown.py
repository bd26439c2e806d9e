"""How a process leaves its job: at the end of Python, in os._exit(), or at once.

Groups outlive the interpreter. The extension's own handlers, which are told the exit status, then
finish or drop their calls, and finalize or abort MPI.
"""

import contextlib
import functools
import os
import sys
import time
from datetime import timedelta
from typing import NoReturn

from collectives._bootstrap import _launchers, _pmi
from collectives._monitor import _watchdog
from collectives._process import state

_PATIENCE = timedelta(seconds=10)


def before_exit() -> None:
    """The package's only atexit hook. It runs after the program's own."""
    _serve_groups_of_others()
    _watchdog.stop()  # A thread that is inside the extension must not outlive the interpreter.
    _end_job_if_raised()
    if state.has_made_a_group:
        from collectives._extension import _C

        if (mpi := _pmi.running_mpi()) and not mpi.ours_to_finalize:
            _C.close_all_groups()  # No thread of ours may be inside MPI when mpi4py finalizes it.
        _C.leave_python()
        # The thread of a gloo group beside ours drops its last tensors a little after wait()
        # returns, and aborts the process if the interpreter has gone by then. This gives it the
        # GIL in time.
        time.sleep(0.05)
    _pmi.finalize()


def _before_os_exit() -> None:
    """Gives the other ranks a moment to exit too, and else aborts the job."""
    if state.mpi:
        from collectives._extension import _C

        state.mpi.finalize(_PATIENCE, "waiting in os._exit(0) for the other ranks to exit")
        _C.exit_if_calls_differed()
    # MPICH tells its launcher of MPI_Finalize only in an exit handler, which os._exit skips.
    _pmi.finalize(for_mpi=bool(state.mpi))


def end_job() -> NoReturn:
    """Exits at once, even while MPI_Init blocks, so that the launcher ends the other ranks."""
    if extension := sys.modules.get("collectives._C"):
        extension.unlink_mpi_files()
    _pmi.abort()  # Hydra would wait for the other ranks, if this one has not started MPI.
    os._exit(1)


@functools.cache
def wrap_os_exit() -> None:
    """If a rank that has spoken to Hydra exits with status 0 and does not finalize, Hydra kills the
    others and reports success.
    """
    stock = os._exit

    @functools.wraps(stock)
    def exit_(status: int) -> NoReturn:
        if status == 0:
            _before_os_exit()
        stock(status)

    os._exit = exit_


@functools.cache
def end_job_on_failure() -> None:
    """Has Hydra end the job if this rank fails. Behind a shell, another program may yet follow."""
    from collectives._extension import _C

    with _pmi.inherited_socket() as connection:
        if connection and _launchers.hydra_proxy() == os.getppid():
            _C.abort_on_failure(connection.fileno())


def _has_raised() -> bool:
    trace = getattr(sys, "last_traceback", None)
    # A test runner or a prompt keeps one too, but that does not reach the outermost frame.
    return trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")


def _serve_groups_of_others() -> None:
    """Rank 0 may finish while others are still making a group, for which they need its store."""
    deadline = time.monotonic() + _PATIENCE.total_seconds()
    with contextlib.suppress(RuntimeError):
        for store in state.groups_of_others:
            while not (_has_raised() or store.check(["made"])) and time.monotonic() < deadline:
                time.sleep(0.01)


def _end_job_if_raised() -> None:
    """mpi4py would finalize MPI, and so wait for ranks that may run on for hours."""
    mpi = _pmi.running_mpi() if _has_raised() else None
    if mpi and not mpi.ours_to_finalize and (launcher := _launchers.detect()) and launcher.size > 1:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        cause = f"densecoll: MPI rank {launcher.rank} raised an exception, which ends the job."
        mpi.abort(cause, 1)
