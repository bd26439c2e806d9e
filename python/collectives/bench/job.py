"""This process's place in a job that a launcher has started."""

import os

from collectives._bootstrap import _launchers


def size() -> int:
    """The number of ranks, or 0 if no launcher has started any."""
    launcher = _launchers.detect()
    return launcher.size if launcher else int(os.environ.get("WORLD_SIZE") or 0)


def is_first() -> bool:
    """Whether this process speaks for the job: it is rank 0, or there is no job."""
    launcher = _launchers.detect()
    return not size() or (launcher.rank if launcher else int(os.environ.get("RANK") or 0)) == 0
