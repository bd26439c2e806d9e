"""Groups that densecoll makes by itself."""

from datetime import timedelta
from typing import Any

from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from collectives._settings import Options


def subgroup(
    name: Any, members: list[int], timeout: timedelta, options: Options | None = None
) -> ProcessGroup:
    """Makes the subgroup directly. new_group() needs all ranks, or a count that may differ."""
    default = c10d._get_default_group()
    group: ProcessGroup = c10d._new_process_group_helper(
        len(members),
        members.index(default.rank()),
        members,
        "densecoll",
        c10d._get_default_store(),
        name,
        backend_options=options,
        timeout=timeout,
        device_id=default.bound_device_id,
    )[0]
    c10d._world.pg_group_ranks[group] = {member: rank for rank, member in enumerate(members)}
    return group
