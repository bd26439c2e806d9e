"""Process groups from mpi4py's communicators, and one MPI library for both packages."""

import contextlib
import ctypes
import os
import secrets
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from collectives import _process, _settings, _torch
from collectives._bootstrap import _launchers, _meeting
from collectives._settings import Options
from collectives._transports import _cray

if TYPE_CHECKING:
    from mpi4py import MPI


def from_mpi4py(
    comm: "MPI.Comm", *, timeout: timedelta | None = None, options: Options | None = None
) -> ProcessGroup:
    """A densecoll group of the communicator's ranks, in its order. Only they call this.

    If they have a default group, the new one is a subgroup of it. Otherwise it becomes the default
    group, so the job's other ranks need not use torch at all. `comm` is not needed afterwards.
    """
    from mpi4py import MPI

    from collectives._transports import _libmpi, _mpi

    if not isinstance(comm, MPI.Comm):
        raise TypeError(f"densecoll: comm must be an mpi4py communicator, not {comm!r}.")
    if _launchers.is_forked_from_rank():
        raise ValueError("densecoll: comm belongs to the process that this one was forked from.")
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise ValueError("densecoll: comm cannot be used, since MPI is not running.")
    if comm == MPI.COMM_NULL or comm.Is_inter():
        raise ValueError("densecoll: comm must be an intracommunicator that this rank belongs to.")
    timeout = timeout or dist.default_pg_timeout
    if mpi := _libmpi.already_loaded():
        # The calls after this one wait only for ranks that have come.
        mpi.watch(timeout, "from_mpi4py, which needs every rank of comm", comm.Barrier)
    # A duplicate made by Dup() would run the copy callbacks of the user's attributes.
    own = comm.Split(0, comm.rank)
    name, members = _introduce(own)
    parent = _mpi.Parent(name, MPI._handleof(own), own.rank)
    _mpi.parents.append(parent)
    if members is None:  # The parent stays, since subgroups are made from it too.
        _launchers.export_local_rank()
        store = _meeting.by_gathering(own.allgather, own.rank, own.size, timeout)
        _process.keep_forever(store)  # Other ranks may need it after this one's program has ended.
        dist.init_process_group(
            "densecoll",
            timeout=timeout,
            store=store,
            rank=own.rank,
            world_size=own.size,
            pg_options=options,
        )
        return _torch.default_group()
    try:
        return _torch.subgroup(name, members, timeout, options)
    finally:
        _mpi.parents.remove(parent)
        own.Free()


def _introduce(own: "MPI.Comm") -> tuple[str, list[int] | None]:
    """A name for the group, and its ranks in the default group if there is one."""
    name = own.bcast(f"mpi4py-{secrets.token_hex(8)}")
    key = f"densecoll/{name}"
    store = _torch.default_store() if dist.is_initialized() else None
    if store and own.rank == 0:
        store.add(key, 1)  # Unlike set(), it has happened when it returns.
    members = own.allgather(dist.get_rank() if store else None)
    together = own.allgather(store is not None and store.check([key]))
    if store and own.rank == 0:
        with contextlib.suppress(RuntimeError):
            store.delete_key(key)
    if all(member is None for member in members):
        return name, None
    if not all(together):
        own.Free()
        raise ValueError(
            "densecoll: the ranks of comm must all be in one default group, or all be in none. "
            'Call init_process_group("densecoll") on all of them before any from_mpi4py.'
        )
    return name, members


class _BeforeMpi4py:
    """An import hook that finds nothing. It loads the MPI library before mpi4py initialises it,
    since loading is when densecoll prepares a library for CUDA tensors.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> None:
        if name != "mpi4py.MPI":
            return
        # The import that follows hits the same error, and mpi4py reports it.
        with contextlib.suppress(ImportError, OSError, RuntimeError):
            from collectives._transports import _libmpi

            chosen = any(os.environ.get(f"MPI4PY_{what}") for what in ("LIBMPI", "MPIABI"))
            is_wheel = "mpi4py._mpiabi" in sys.modules  # Other builds are linked to one MPI.
            if is_wheel and not chosen and (launcher := _launchers.detect()):
                # The wheel looks neither for MVAPICH's name nor beside the launcher, but it
                # takes a library that is loaded already.
                _libmpi.load(launcher, _settings.resolve()["libmpi"])
                return
            _cray.load_gtl(os.environ.get("MPI4PY_LIBMPI", ""))
            # The wheel's finder loads its choice. Other builds load theirs with the extension,
            # which does not initialise MPI until it is imported.
            specs = (finder.find_spec(name, path) for finder in self._later_finders())
            spec = next(filter(None, specs), None)
            if not _libmpi.already_loaded() and spec and spec.origin:
                ctypes.CDLL(spec.origin, sys.getdlopenflags())
                _libmpi.already_loaded()

    def _later_finders(self) -> list[Any]:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        return [finder for finder in later if hasattr(finder, "find_spec")]


def share_library() -> None:
    sys.meta_path.insert(0, _BeforeMpi4py())
