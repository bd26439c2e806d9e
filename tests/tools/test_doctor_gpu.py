"""The doctor's self-test of the CUDA kernels and transports, on the device under test."""

import contextlib
import itertools
import os
import sys
import warnings
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from collectives import _settings, info
from collectives._extension import _C
from collectives._harness import launch as harness
from collectives._transports import _libmpi, _nccl
from collectives.doctor import alone, gpu_test, ranks
from collectives.doctor.report import Finding
from support import device, launch
from test_doctor import DOCTOR, PASSED, is_one_report, says

ON_GPU = f"{PASSED}, async flat all_gather, reused memory$"
KERNELS = "passed pack, unpack, reduce$"
_meetings = itertools.count()


@pytest.mark.device
def test_alone_with_one_gpu_tests_every_transport(aware_mpi):
    env = {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "PATH": f"{aware_mpi.mpirun.parent}:{os.environ['PATH']}",
        "DENSECOLL_LIBMPI": str(aware_mpi.library),
    }
    output = launch.run([sys.executable, *DOCTOR, "--timeout", "90"], env, timeout=240).check()
    assert is_one_report(output, "No problems found."), output
    assert says(output, "CUDA kernels", KERNELS)
    assert says(output, "CUDA transport", r"host \(not nccl, since ranks 0, 1 share a GPU")
    assert says(output, "CUDA nccl", "ranks share a GPU")
    assert says(output, "CUDA mpi", "mpi .* takes device pointers")
    for name in ("host", "nccl", "mpi"):
        assert says(output, f"CUDA {name}", ON_GPU)
        assert output.count(f"CUDA {name}".ljust(15) + "passed") == 1


def test_mpi_that_crashes_is_reported_with_its_last_words(tmp_path, monkeypatch):
    mpirun = tmp_path / "bin" / "mpirun"
    mpirun.parent.mkdir()
    mpirun.write_text("#!/bin/sh\necho HYDRA: a rank got signal 11; exit 139")
    mpirun.chmod(0o755)
    library = SimpleNamespace(path=str(tmp_path / "lib" / "libmpi.so.12"), is_open_mpi=False)
    monkeypatch.setattr(_libmpi, "load", lambda *_: library)

    def report(verdict):
        tried = [Finding("CUDA-aware MPI", f"{verdict}, since it says so")]
        values = {"cuda": "auto", "libmpi": ""}
        return "\n".join(map(str, alone._test_mpi_on_gpus(tried, values, timedelta(seconds=30))))

    assert says(report("no"), "CUDA mpi", "not tested, since no CUDA-aware MPI")
    crash = f"PROBLEM: `{mpirun} .* status 139.*> HYDRA: a rank got signal 11.*MPI_CUDA=off"
    assert says(report("yes"), "CUDA mpi", crash)


def sums_in_half_precision(reduce):
    def faulty(terms, output, op, isa):
        first = terms[0].new_empty(terms[0].shape)
        reduce(terms[:2], first, op, isa)
        reduce([first, *terms[2:]], output, op, isa)

    return mock.patch.object(_C, "reduce", faulty)


def ignores_strides(unpack):
    def faulty(flat, tensor, isa):
        unpack(flat, tensor.as_strided(flat.shape, flat.stride()), isa)

    return mock.patch.object(_C, "unpack", faulty)


def mpi_sends_stale_data(broadcast):
    """As a cache of IPC handles does, when a tensor has the size and so the address of the last."""
    first = {}

    def faulty(tensor, root, group):
        broadcast(tensor, root, group=group)
        if tensor.numel() > 1 and info(group).cuda.transport == "mpi":
            tensor.copy_(first.setdefault(tensor.numel(), tensor.cpu()))

    return mock.patch.object(dist, "broadcast", faulty)


def self_test(rank, size, fault):
    """Only rank 1 has the fault. The pool's default group has chosen MPI."""
    timeout = timedelta(seconds=30)
    store = dist.PrefixStore(f"{next(_meetings)}", dist.distributed_c10d._get_default_store())
    with mock.patch.object(dist, "rendezvous", return_value=iter([(store, rank, size)])):
        members = ranks.meet(timeout)
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(mock.patch.object(harness, "claim_gpu", device.here))
        stack.enter_context(mock.patch.dict(os.environ))
        if fault == "kernels" and rank == 1:
            stack.enter_context(sums_in_half_precision(_C.reduce))
            stack.enter_context(ignores_strides(_C.unpack))
        if fault == "mpi" and rank == 1:
            stack.enter_context(mpi_sends_stale_data(dist.broadcast))
            stack.enter_context(mock.patch.object(_nccl, "is_available", lambda: False))
        findings = gpu_test.findings(members, _settings.resolve(), timeout, with_mpi=True)
        return "\n".join(map(str, findings))


@pytest.mark.pools("aware")
def test_wrong_kernels_are_found(peers):
    (output,) = set(peers.run(self_test, "kernels"))
    assert says(output, "CUDA kernels", r"PROBLEM on rank 1: unpack got \d+ values wrong")
    assert says(output, "CUDA kernels", r"PROBLEM on rank 1: reduce got \d+ values.*Rebuild")
    assert says(output, "CUDA kernels", f"ranks? 0.*: {KERNELS}")
    assert output.count("PROBLEM") == 2 and "CUDA transport" not in output


@pytest.mark.pools("aware")
def test_wrong_transport_is_found_and_the_others_are_still_tested(peers):
    (output,) = set(peers.run(self_test, "mpi"))
    assert says(output, "CUDA mpi", "PROBLEM on rank 1: reused memory got .*DENSECOLL_MPI_CUDA=off")
    assert output.count("PROBLEM") == 1
    assert says(output, "CUDA host", ON_GPU)
    assert says(output, "CUDA nccl", "not tested, since torch has no NCCL on rank 1")
