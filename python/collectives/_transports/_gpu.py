"""Chooses how a group moves CUDA tensors. Every rank makes the same choice."""

import contextlib
import functools
import hashlib
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed import DistBackendError

from collectives._bootstrap._members import Members, Unavailable, ranks_in_words
from collectives._extension import _C, check_kernels
from collectives._torch import nccl2_factory, nccl_connects_at_once
from collectives._transports import _cpu, _cuda_aware, _libmpi, _mpi, _nccl

# For a connection that carries only headers, and lists of counts for errors.
_HEADERS_ONLY = {"workspace": 1, "shm_read": "off"}
# The first rank to choose a route decides for the group: one of these two, or the obstacle to NCCL.
_BY_ALL, _BY_A_PAIR = "nccl", "nccl, before all ranks had come"


@dataclass(frozen=True)
class Choice:
    """The chosen route for CUDA tensors. The extension reads these fields."""

    device: torch.device
    transport: str
    reason: str
    workspace: int
    device_pointers: bool = False
    nccl: Any = None
    has_pair_communicators: bool = False


class Chooser:
    """Chooses one group's route for CUDA tensors. Backend::Hooks says when each method is used."""

    def __init__(
        self, members: Members, settings: dict[str, Any], nccl_options: Any, asked: str | None
    ) -> None:
        """`asked` is the backend that the program named for CUDA tensors, if we get those."""
        self._members, self._settings, self._nccl_options = members, settings, nccl_options
        self._asked = asked
        self.may_use_nccl: bool = settings["cuda"] in ("auto", "nccl")
        self._nccl_store = members.store_for("nccl")
        self._has_published = False
        self._mpi_aware, self._mpi_reason, self._mpi_hint = False, "", ""

    def barrier_gpu(self) -> _C.BarrierGpu:
        if self._asked not in ("nccl", "densecoll") or not _C.has_kernels(torch.device("cuda")):
            return _C.BarrierGpu.never
        stands_for_nccl = self._asked == "nccl" and self.may_use_nccl and torch.cuda.is_available()
        return _C.BarrierGpu.always if stands_for_nccl else _C.BarrierGpu.if_in_use

    def offer(self, device: torch.device | None) -> tuple[torch.device, int] | None:
        """This rank's GPU, and an id that ranks share if they cannot use NCCL together."""
        device = device or _nccl.gpu_in_use()
        if device is None or not (self.may_use_nccl and _nccl.is_available()):
            return (device, 0) if device else None
        name = _nccl.gpu_name(device)
        ways_to_share = "NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE"
        if self._settings["cuda"] == "nccl" and any(map(os.environ.get, ways_to_share)):
            name = str(self._members.rank)
        return device, int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little") | 1

    def connects_at_once(self) -> bool:
        """Whether to connect as the group is made, as torch's own "nccl" would. Collective.

        A program that asked for densecoll may be meant for CPUs, so each of its ranks must have
        begun to use a GPU of its own.
        """
        if not (self._asked and self.may_use_nccl and nccl_connects_at_once()):
            return False
        barrier_gpu = self.barrier_gpu()
        if barrier_gpu == _C.BarrierGpu.always:
            mine = self._members.rank + 1
        else:
            offer = self.offer(None) if barrier_gpu == _C.BarrierGpu.if_in_use else None
            mine = offer[1] if offer else 0
        return len({0, *self._members.exchange(mine)}) > self._members.size

    def connect_second(self, first: _C.Connection) -> _C.Connection | None:
        """Makes the second connection that CUDA tensors may need beside the CPU's.

        Collective, and called while the group is made.
        """
        members, settings = self._members, self._settings
        if settings["cuda"] == "mpi":
            second = None if first.name.endswith("mpi") else self._connect_mpi()
            self._ask_mpi()
            # Shared memory cannot take device pointers.
            if self._mpi_aware and not second and isinstance(first, _C.ClusterConnection):
                return self._connect_mpi()
            return second
        if settings["cuda"] != "host" and settings["agree"] == "always":
            return _cpu.connect_cpu(members, settings | _HEADERS_ONLY)[0]
        return None

    def connect_checks(self, mpi_has_threads: bool) -> _C.Connection:
        """Makes the connection over which a thread compares the calls on NCCL. Collective."""
        members = self._members.apart("checks")
        settings = self._settings | _HEADERS_ONLY | ({} if mpi_has_threads else {"cpu": "gloo"})
        connection = _cpu.connect_cpu(members, settings)[0]
        members.clear_store(connection)
        return connection

    def _connect_mpi(self) -> _C.Connection:
        try:
            return _mpi.connect(self._members, self._settings).connection
        except Unavailable as why:
            raise self._members.error(f"DENSECOLL_CUDA=mpi cannot work: {why}.") from None

    def _named(self, ranks: list[int]) -> str:
        """By their global ranks, since a warning does not name the group."""
        return ranks_in_words(sorted(self._members.label.global_ranks[rank] for rank in ranks))

    def _ask_mpi(self) -> None:
        mpi = _libmpi.load(None, "")
        mine = _cuda_aware.detect(mpi.path, self._settings["mpi_cuda"])
        answers = self._members.exchange([*mine, _cuda_aware.can_be_forced(mpi.path)])
        refusers = [rank for rank, (aware, *_) in enumerate(answers) if not aware]
        if all(can_be_forced for *_, can_be_forced in answers):
            self._mpi_hint = ". DENSECOLL_MPI_CUDA=on overrides that"
        self._mpi_aware = not refusers
        if refusers:
            verdict = f"is not CUDA-aware on {self._named(refusers)}: {answers[refusers[0]][1]}"
        else:
            verdict = f"takes device pointers: {answers[0][1]}"
        self._mpi_reason = f"{mpi.version} {verdict}"

    def choose(self, device: torch.device | None, peers: list[int] | None, batch: bool) -> Choice:
        """Chooses the route at the first CUDA tensor, which first shows what GPU a rank uses.

        `peers` are those of a send, a receive or a batch, and None for a collective. A barrier may
        have no device.
        """
        settings = self._settings
        forced = f"DENSECOLL_CUDA={settings['cuda']}"
        if self.may_use_nccl or device is None:
            return self._choose_nccl(device, forced, peers, batch)
        check_kernels(device)
        if settings["cuda"] == "host":
            return Choice(device, "host", forced, settings["workspace"])
        reason = f"{forced}; {self._mpi_reason}"
        if self._mpi_aware:
            return Choice(device, "mpi", reason, settings["cuda_workspace"], device_pointers=True)
        _warn_once(_Obstacle("mpi", self._mpi_reason + self._mpi_hint))
        return Choice(device, "mpi", reason, settings["workspace"])

    def _survey(self, ranks: Iterable[int], for_batch: bool = False) -> tuple[str | None, int]:
        """Why these ranks cannot use NCCL; and if they can, which of its two candidates each takes
        for its GPU. Waits until each has published those.
        """
        try:
            reports = self._members.collect(ranks)
        except DistBackendError as error:
            if not for_batch:
                raise
            raise DistBackendError(
                f"{error} NCCL's first batch needs every rank. Pass device_id= to "
                "init_process_group, or first call barrier() once each rank has set its device."
            ) from None
        if lacking := [rank for rank, report in reports.items() if not report["nccl"]]:
            return f"torch has no NCCL on {self._named(lacking)}", 0
        sharers = []
        for candidate in range(2):
            holders: dict[str, list[int]] = {}
            for rank, report in reports.items():
                holders.setdefault(report["gpus"][candidate], []).append(rank)
            sharers.append(max(holders.values(), key=len))
            if len(sharers[-1]) == 1:
                return None, candidate
        # NCCL has ways to share a GPU, for those who ask for it.
        is_obstacle = self._settings["cuda"] == "auto"
        return f"{self._named(sharers[0])} share a GPU" if is_obstacle else None, 0

    def _announce(self, batch: bool) -> None:
        if batch:
            self._members.decide("batch", "waits")

    def batch_is_waiting(self) -> bool:
        with contextlib.suppress(RuntimeError):  # The barrier itself reports a rank that is gone.
            return self._members.has_decided("batch")
        return False

    def _decide(self, obstacle: str | None, by_all: bool) -> str:
        members = self._members
        decision = members.decide("route", obstacle or (_BY_ALL if by_all else _BY_A_PAIR))
        if obstacle and decision in (_BY_ALL, _BY_A_PAIR):
            raise members.error(
                f"an earlier send between two other GPUs chose NCCL, but {obstacle}. "
                "Set DENSECOLL_CUDA=host."
            )
        return decision

    def confirm(self, batch: bool) -> None:
        """Checks that NCCL suits all ranks, if a message has chosen it."""
        self._announce(batch)
        obstacle, _ = self._survey(range(self._members.size), batch)
        self._decide(obstacle, by_all=True)

    def _choose_nccl(
        self, device: torch.device | None, forced: str, peers: list[int] | None, batch: bool
    ) -> Choice:
        members, settings = self._members, self._settings
        members.doing = "at the first CUDA tensor of"
        # Ranks that have not set their devices yet may all have touched the first.
        second = device or _nccl.gpu_by_rank(members)
        candidates = [device or _nccl.gpu_in_use() or second, second]
        if not self._has_published:
            with members.sharing_errors():
                check_kernels(second)
                mine = {"gpus": [*map(_nccl.gpu_name, candidates)], "nccl": _nccl.is_available()}
            members.publish(mine)
            self._has_published = True
        self._announce(batch)
        if peers is None:
            obstacle, candidate = self._survey(range(members.size))
        else:
            # A receive from any source, or a message to this rank itself, names no second GPU. So
            # wait until some other rank has published its own.
            known = members.published_ranks(at_least=min(members.size, 2))
            obstacle, candidate = self._survey({*known, *peers})
            if batch and not obstacle and not members.has_decided("route"):
                obstacle, candidate = self._survey(range(members.size), for_batch=True)
        by_all = peers is None or batch or members.size <= 2
        decision, device = self._decide(obstacle, by_all), candidates[candidate]
        if decision not in (_BY_ALL, _BY_A_PAIR):
            if settings["cuda"] == "nccl":
                raise members.error(f"{forced} cannot work: {decision}.")
            _warn_once(_Obstacle("nccl", decision))
            return Choice(device, "host", f"not nccl, since {decision}", settings["workspace"])
        # The newer class would make the first pair wait for all ranks.
        is_lazy = decision == _BY_A_PAIR or not nccl2_factory()
        nccl = (
            self._lazy_nccl
            if is_lazy
            else _nccl.create_bound(members, self._nccl_store, self._nccl_options, device)
        )
        reason = forced if settings["cuda"] == "nccl" else "each rank has a GPU of its own"
        return Choice(device, "nccl", reason, settings["cuda_workspace"], False, nccl, is_lazy)

    @functools.cached_property
    def _lazy_nccl(self) -> Any:
        return _nccl.create_lazy(self._members, self._nccl_store, self._nccl_options)

    def unconnected_nccl(self) -> Any:
        """For a program that configures torch's backend before its first call."""
        can_work = self._asked and self.may_use_nccl and _nccl.is_available()
        is_lazy = can_work and torch.cuda.is_available() and not nccl2_factory()
        return self._lazy_nccl if is_lazy else None


@dataclass(frozen=True)
class _Obstacle:
    library: str
    reason: str = field(compare=False)  # It names ranks, and so differs from group to group.


@functools.cache
def _warn_once(obstacle: _Obstacle) -> None:
    warnings.warn(
        f"densecoll: CUDA tensors are staged through host memory, since {obstacle.reason}.",
        stacklevel=2,
    )
