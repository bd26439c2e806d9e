"""Makes the backend of one process group. All set-up that needs every rank happens here."""

import contextlib
import copy
import functools
import time
import warnings
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from torch._C._distributed_c10d import Backend as TorchBackend
from torch.distributed import Store

from _densecoll_replace import asked_for_cuda
from _densecoll_torch_versions import argument_of_new_group, hide_from_new_group
from collectives import _settings
from collectives._api._info import hosts_in_words
from collectives._bootstrap import _cores, _launchers, _siblings, _subgroups
from collectives._bootstrap._members import Members, ranks_in_words
from collectives._extension import _C, instruction_set
from collectives._monitor import _stalls
from collectives._transports import _cpu, _gpu, _mpi, _nccl

hide_from_new_group(_C.Backend)

_DESCRIPTORS_FOR_SET_UP = 12


def create_backend(group: Any, options: object) -> _C.Backend:
    """`options` may also be those of the backend that the program was written for."""
    foreign = isinstance(options, TorchBackend.Options)
    nccl_options = options if foreign and _nccl.is_options(options) else None
    launcher = _launchers.detect()
    whole_job = launcher and launcher.size == group.group_size and not group.global_ranks_in_group
    with _siblings.all_needed() if whole_job else contextlib.nullcontext():
        members = Members(group, options)
    if whole_job and group.group_size > 1:
        _launchers.note_mpi_owner()
        if not _mpi.is_running():
            _siblings.end_job_on_failure()
        _subgroups.include_other_ranks()
    # torch itself connects a group that has a device.
    may_connect = not argument_of_new_group("device_id")
    ours = None if foreign else options
    return _create(members, ours, nccl_options, asked_for_cuda(), may_connect)


def _create(
    members: Members, options: Any, nccl_options: Any, asked: str | None, may_connect: bool
) -> _C.Backend:
    """`asked` is the backend that the program named for CUDA tensors, if this one gets those."""
    with members.sharing_errors():
        if not _C.has_spare_descriptors(_DESCRIPTORS_FOR_SET_UP):
            raise members.error(f"rank {members.rank} has too many open files. Raise `ulimit -n`.")
        settings = _settings.resolve(options)
        isa = instruction_set(settings["isa"])
    _compare(members, _settings.shared(settings), settings["host_id"])
    settings = _cpu.without_parents_mpi(members, settings)
    _launchers.export_local_rank()
    connection, reason = _cpu.connect_cpu(members, settings)
    name = connection.name
    if settings["reduce"] == "native":
        reason = _explain_native(settings, name, reason)
    gpu = _gpu.Chooser(members, settings, copy.copy(nccl_options), asked)
    second = gpu.connect_second(connection)
    connects = may_connect and gpu.connects_at_once()
    members.clear_store(connection)
    if settings["log"] != "off" and members.rank == 0:
        where = f" on {hosts_in_words(members.hosts)}" if len(members.hosts) > 1 else ""
        who = _C.ranks_in_words(members.label.global_ranks)
        line = f'made group "{members.name}" of {who}{where}: {name} ({reason})'
        _C.log_line(members.label.global_rank, line)
    backend = _C.Backend(
        label=members.label,
        connection=connection,
        reason=reason,
        hosts=members.hosts,
        second=second,
        isa=isa,
        cores=_cores.spare(),
        reducing=getattr(_C.Reducing, settings["reduce"]),
        assume=settings["agree"] == "assume",
        logged=settings["log"] == "debug",
        may_use_nccl=gpu.may_use_nccl,
        barrier_gpu=gpu.barrier_gpu(),
        checks_calls=settings["agree"] in ("auto", "always"),
        timeout=members.timeout,
        gpu=gpu,
        split=functools.partial(_split, members, options, nccl_options, asked),
    )
    _stalls.watch(backend, members)
    if connects:
        backend.connect(None, is_guess=True)
    return backend


def _explain_native(settings: dict[str, Any], name: str, reason: str) -> str:
    """The reason for the CPU's transport `name`. Warns if no sum of the group can reach MPI."""
    if name == "mpi" and settings["cpu"] == "auto":
        return f"DENSECOLL_REDUCE=native, and {reason}"
    if "mpi" not in (name, settings["cuda"]):
        warnings.warn(
            f"densecoll: DENSECOLL_REDUCE=native acts as auto, since the group uses {name} "
            f"({reason}). For MPI's own sums, start the ranks with mpirun and leave DENSECOLL_CPU "
            "unset, and for CUDA tensors set DENSECOLL_CUDA=mpi.",
            stacklevel=2,
        )
    return reason


def _split(
    parent: Members,
    parents_options: Any,
    nccl_options: Any,
    asked: str | None,
    store: Store | None,
    ranks: list[int],
    name: str,
    timeout: timedelta,
    options: object,
) -> _C.Backend | None:
    """All of the parent's ranks call this, unless there is no `store` and the parent shrinks."""
    settings = options if isinstance(options, _settings.Options) else parents_options
    if store is not None and len(ranks) < parent.size:
        _subgroups.start_mpi_if_asked(parent.store, parent.rank, parent.size, settings, timeout)
    if parent.rank not in ranks:
        return None
    group = SimpleNamespace(
        group_rank=ranks.index(parent.rank),
        group_size=len(ranks),
        group_id=name,
        timeout=timeout,
        store=store or parent.store,
        global_ranks_in_group=[(parent.global_ranks or range(parent.size))[r] for r in ranks],
    )
    return _create(
        Members(group, settings, parent),
        settings,
        options if _nccl.is_options(options) else nccl_options,
        asked,
        may_connect=store is not None,  # A group that is shrunk gets its parent's communicator.
    )


def before_exit() -> None:
    """Runs as the interpreter shuts down. Groups outlive that, until the exit status is known."""
    _stalls.stop()
    if _mpi.finalized_by_others():
        _mpi.abort_if_raised()
        _C.close_all_groups()  # No thread of ours may be inside MPI when it is finalized.
    _C.leave_python()
    # The thread of a gloo group beside ours drops its last tensors a little after wait() returns,
    # and aborts the process if the interpreter has gone by then. This gives it the GIL in time.
    time.sleep(0.05)


def _compare(members: Members, mine: dict[str, Any], host_id: str) -> None:
    everyones = members.introduce(mine, host_id)
    for name in mine:
        holders: dict[Any, list[int]] = {}
        for rank, theirs in enumerate(everyones):
            holders.setdefault(theirs.get(name), []).append(rank)
        if len(holders) > 1:
            values = "; ".join(
                f"{value} on {ranks_in_words(who)}" for value, who in holders.items()
            )
            raise members.error(
                f"{_settings.variable(name)} must be the same on all ranks, but is {values}."
            )
