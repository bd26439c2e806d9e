"""Notices a rank on this host that has ended before it has joined the job.

Hydra takes no notice of the end of one that has not started MPI, and the others would wait for
it until their timeout, in calls that cannot be interrupted. Open MPI's mpirun ends such a job.
"""

import contextlib
import os
from pathlib import Path

import torch.distributed as dist

from collectives._bootstrap import _launchers, _shutdown
from collectives._monitor import _watchdog

_INTERVAL_S = 1.0


def all_needed(launcher: _launchers.Launcher) -> contextlib.AbstractContextManager[None]:
    """For a wait that needs every rank of the job. Ends this process if one on this host ends.

    A process that has a default group is making a side group, whose members may be of other jobs.
    """
    proxy, started = _launchers.hydra_proxy(), _launchers.local_size(launcher)
    if proxy and started and not dist.is_initialized():
        return _watchdog.running(_watch(proxy, started, launcher.rank))
    return contextlib.nullcontext()


def _watch(proxy: int, started: int, rank: int) -> _watchdog.Watch:
    missed_before = missing = 0
    # Checked twice, since a rank may join and end while this one is nearly through.
    while missed_before <= 0 or missing <= 0:
        yield _INTERVAL_S
        missed_before, missing = missing, started - _living_children(proxy)
    yield 0  # The wait may have ended during the count.
    cause = (
        f"densecoll: rank {rank} is waiting for every rank to call init_process_group, but "
        f"{missing} of the {started} on its host exited without doing so. Ending the job.\n"
    )
    os.write(2, cause.encode())
    _shutdown.end_job()


def _living_children(parent: int) -> int:
    count = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):  # It has just ended.
            state, its_parent = _launchers.state_and_parent(int(process.name))
            count += its_parent == parent and state != "Z"
    return count
