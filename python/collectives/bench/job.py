"""This process's place in a job that a launcher has started."""

import os

from collectives._bootstrap import _launchers


def size() -> int:
    """The number of ranks, or 0 if no launcher has started any."""
    launcher = _launchers.detect()
    return launcher.size if launcher else int(os.environ.get("WORLD_SIZE") or 0)


def leave_if_only_task() -> None:
    """Drops a launcher that has started only this process, so that it can start ranks itself."""
    if (launcher := _launchers.detect()) and launcher.size == 1:
        for name in [*os.environ]:
            if name.startswith(("SLURM_", "PMI_", "PMIX_", "OMPI_COMM_", "MV2_COMM_", "MPI_LOCAL")):
                del os.environ[name]


def is_first() -> bool:
    """Whether this process speaks for the job: it is rank 0, or there is no job."""
    launcher = _launchers.detect()
    return not size() or (launcher.rank if launcher else int(os.environ.get("RANK") or 0)) == 0
