"""Makes the backend of one process group. All set-up that needs every rank happens here."""

import contextlib
import copy
import warnings
from datetime import timedelta
from typing import Any

from torch.distributed import Store

from collectives import _settings, _torch
from collectives._api._info import hosts_in_words
from collectives._bootstrap import _cores, _launchers, _replace, _shutdown, _siblings, _subgroups
from collectives._bootstrap._members import Members, ranks_in_words
from collectives._extension import _C, instruction_set
from collectives._monitor import _stalls
from collectives._process import state
from collectives._transports import _cpu, _gpu, _mpi, _nccl

_torch.hide_from_new_group(_C.Backend)

_DESCRIPTORS_FOR_SET_UP = 12


def create_backend(group: Any, options: object) -> _C.Backend:
    """`options` may also be those of the backend that the program was written for."""
    state.has_made_a_group = True
    rank, size, global_ranks = group.group_rank, group.group_size, group.global_ranks_in_group
    launcher = _launchers.detect()
    job = launcher if launcher and launcher.size == size and not global_ranks else None
    with _siblings.all_needed(job) if job else contextlib.nullcontext():
        name, timeout = group.group_id, group.timeout
        members = Members(group.store, rank, size, name, timeout, global_ranks, options)
    if job and size > 1:
        _launchers.note_mpi_owner()
        if not _mpi.is_running():
            _shutdown.end_job_on_failure()
        _subgroups.include_other_ranks()
    foreign = isinstance(options, _torch.BackendOptions)
    nccl_options = options if foreign and _nccl.is_options(options) else None
    # torch itself connects a group that has a device.
    may_connect = not _torch.argument_of_new_group("device_id")
    ours = None if foreign else options
    return _create(members, ours, nccl_options, _replace.asked_for_cuda(), may_connect)


def _create(
    members: Members, options: Any, nccl_options: Any, asked: str | None, may_connect: bool
) -> _C.Backend:
    """`asked` is the backend that the program named for CUDA tensors, if this one gets those."""

    def split(
        store: Store | None, ranks: list[int], name: str, timeout: timedelta, given: object
    ) -> _C.Backend | None:
        """All of the group's ranks call this, unless there is no `store` and the group shrinks."""
        ours = given if isinstance(given, _settings.Options) else options
        if store is not None and len(ranks) < members.size:
            _subgroups.start_mpi_if_asked(members.store, members.rank, members.size, ours, timeout)
        if members.rank not in ranks:
            return None
        place = store or members.store, ranks.index(members.rank), len(ranks)
        global_ranks = [(members.global_ranks or range(members.size))[rank] for rank in ranks]
        child = Members(*place, name, timeout, global_ranks, ours, members)
        of_nccl = given if _nccl.is_options(given) else nccl_options
        # A group that is shrunk gets its parent's communicator.
        return _create(child, ours, of_nccl, asked, may_connect=store is not None)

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
        split=split,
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
