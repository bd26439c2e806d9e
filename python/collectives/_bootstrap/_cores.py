"""How many cores this rank's kernels may use without taking one from another rank."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import torch.distributed as dist

from collectives._bootstrap import _hosts, _launchers

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_fewest: int | None = None  # Over the groups so far that have had all the job's ranks.


def claim() -> list[Any]:
    """What a rank tells the others: its machine, the mask of its cores, and its quotas."""
    return [_hosts.machine(), f"{sum(1 << core for core in os.sched_getaffinity(0)):x}", _quotas()]


def _quotas() -> dict[str, float]:
    """The CPU quota, in cores, of this process's cgroup and of each above it, by its inode."""
    quotas, lines = {}, []
    with contextlib.suppress(OSError):
        lines = _OWN_CGROUPS.read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        root = _CGROUPS / "cpu" if controllers else _CGROUPS  # In version 1, and in version 2.
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        own = Path(path.lstrip("/"))
        for folder in (root / each for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # No quota is "max", or -1.
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas[str(folder.stat().st_ino)] = quota / period
    return quotas


def _share(own: list[Any], claims: list[list[Any]]) -> int:
    machine, mask, quotas = own[0], int(own[1], 16), own[2]
    near = [claim for claim in claims if claim[0] == machine]
    shares = [mask.bit_count() / sum(mask & int(theirs, 16) > 0 for _, theirs, _ in near)]
    shares += [quotas[cgroup] / sum(cgroup in each for *_, each in near) for cgroup in quotas]
    return max(int(min(shares)), 1)


def divide(own: list[Any], claims: list[list[Any]]) -> None:
    """Shares this rank's cores, and each of its quotas, equally with the ranks that have them."""
    global _fewest
    if not dist.is_initialized() or len(claims) >= dist.get_world_size():
        share = _share(own, claims)
        _fewest = min(share, _fewest or share)


def spare() -> int:
    """A rank takes one core until it has heard from all the others."""
    if _fewest is None and dist.is_initialized():
        return 1
    return _fewest or _spare_without_a_group()


@functools.cache
def _spare_without_a_group() -> int:
    is_rank = "WORLD_SIZE" in os.environ or _launchers.detect()
    return 1 if is_rank else _share(own := claim(), [own])
