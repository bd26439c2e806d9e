"""How many cores this rank's kernels may use without taking one from another rank."""

import functools
import os

import torch.distributed as dist

from collectives._bootstrap import _hosts, _launchers

_fewest: int | None = None  # Over the groups so far that have had all the job's ranks.


def claim() -> list[str]:
    """What a rank tells the others: its machine, and the mask of the cores that it may run on."""
    return [_hosts.machine(), f"{sum(1 << core for core in os.sched_getaffinity(0)):x}"]


def divide(own: list[str], claims: list[list[str]]) -> None:
    """Shares this rank's cores equally with the ranks that may run on any of them."""
    global _fewest
    if dist.is_initialized() and len(claims) < dist.get_world_size():
        return
    mask = int(own[1], 16)
    sharing = sum(machine == own[0] and mask & int(theirs, 16) > 0 for machine, theirs in claims)
    share = max(mask.bit_count() // sharing, 1)
    _fewest = min(share, _fewest or share)


def spare() -> int:
    """A rank takes one core until it has heard from all the others."""
    if _fewest is None and dist.is_initialized():
        return 1
    return _fewest or _spare_without_a_group()


@functools.cache
def _spare_without_a_group() -> int:
    is_rank = "WORLD_SIZE" in os.environ or _launchers.detect()
    return 1 if is_rank else len(os.sched_getaffinity(0))
