"""Observes and steers the mock GPU of this process. See README.md."""

import contextlib
import ctypes
import functools
import os
from collections import Counter
from typing import NamedTuple

import torch

from mockgpu import library

# In the order of ncclDataType_t.
_NCCL_TYPES = """int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 float8_e4m3fn
    float8_e5m2"""
_DTYPES = [getattr(torch, name) for name in _NCCL_TYPES.split()]


class NcclCall(NamedTuple):
    """A call that moves data, or "Init", "Shrink", "Abort" or "Destroy" of a communicator."""

    name: str  # As in "AllReduce", "Send" or "AlltoAll".
    count: int  # NCCL's own argument, so one rank's part. For a communicator, its ranks.
    dtype: torch.dtype | None
    bytes: int  # Of `count` elements.
    peer: int | None  # Or the root.
    stream: int  # As in torch.cuda.Stream.cuda_stream.
    launch: int  # The calls of one NCCL group have the same number.


def counts():
    """How often each CUDA and NCCL function, kernel and operator has been called, and totals."""
    lines = library.counts().decode().splitlines()
    return Counter({name: int(count) for name, count in (line.split("\t") for line in lines)})


def take_nccl_calls():
    """The NCCL calls since the last take, or the last 65,536 of them."""
    calls = []
    for name, *numbers in map(str.split, library.take_nccl_calls().decode().splitlines()):
        count, code, peer, stream, launch = map(int, numbers)
        dtype = _DTYPES[code] if code >= 0 else None
        size = count * dtype.itemsize if dtype else 0
        calls.append(
            NcclCall(name, count, dtype, size, peer if peer >= 0 else None, stream, launch)
        )
    return calls


def take_faults():
    """The texts of the faults since the last take, which then fail no test."""
    library.settle()
    return library.take_faults().decode().splitlines()


def allow_contexts(*indices):
    """Makes it a fault for this process to have a context on any other device."""
    library.allow_contexts(sum(1 << index for index in set(indices)))


def hold():
    """Stalls the current stream of the current device, until release_holds()."""
    library.hold(*library.current_stream(torch.cuda.current_device()))


def release_holds():
    library.release_holds()


def fail_launch(kind, after=0):
    """Spoils one launch of a kernel, once `after` more have gone well. None calls that off.

    "error" fails it. "endless" makes the kernel run, and "blocks" makes the launch itself block,
    until release_holds().
    """
    if kind not in ("error", "endless", "blocks", None):
        raise ValueError(f"no such failure: {kind!r}")
    library.fail_launch((kind or "").encode(), after if kind else -1)


def set_full(full):
    """Whether new device and pinned memory is refused. torch can still use what it has cached."""
    library.set_full(full)


def fail_nccl(newest_only=False):
    """The communicators that exist report a remote error from now on."""
    library.fail_nccl(newest_only)


def hang_nccl(newest_only=False):
    """From now on, the kernels of the communicators that exist run until an abort."""
    library.hang_nccl(newest_only)


@contextlib.contextmanager
def skipping_nccl():
    """NCCL's calls are logged, but move nothing and wait for no peer."""
    library.skip_nccl(True)
    try:
        yield
    finally:
        library.skip_nccl(False)


@contextlib.contextmanager
def ignoring(name):
    """On every thread, "cudaStreamWaitEvent" does nothing, or "cudaEventQuery" says done."""
    if name not in ("cudaStreamWaitEvent", "cudaEventQuery"):
        raise ValueError(f"cannot ignore {name!r}")
    library.ignore(name.encode())
    try:
        yield
    finally:
        library.ignore(b"")


@functools.cache
def watch_mpi():
    """Checks and counts the device buffers that MPI is given. Call it before MPI is loaded."""
    return ctypes.CDLL(f"{os.environ['MOCKGPU_HOME']}/libmpi_watch.so", ctypes.RTLD_GLOBAL)


def take_mpi_requests():
    """How many requests for device memory MPI has begun, and not ended, since the last take."""
    return watch_mpi().mockgpu_take_mpi_requests()
