"""`--compare oneccl`: Intel's oneCCL, called through oneccl.cpp."""

import atexit
import ctypes
import functools
import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from collectives._harness.operations import Case, Run
from collectives._transports import _libmpi
from collectives.bench import job
from collectives.bench.arguments import Plan

COLLECTIVES = [
    *("all_reduce", "all_gather", "reduce_scatter", "all_to_all"),
    *("broadcast", "reduce", "barrier"),
]
# The values of ccl::datatype and ccl::reduction.
_TYPES = {torch.int8: 0, torch.uint8: 1, torch.int32: 4, torch.int64: 6}
_TYPES |= {torch.float16: 8, torch.float32: 9, torch.float64: 10, torch.bfloat16: 11}
_OPS = {None: 0, "sum": 0, "prod": 1, "min": 2, "max": 3}
# Later wheels of oneccl-cpu need a libccl.so.2 that they do not include. A folder of its own keeps
# Intel MPI, which comes along, from replacing the environment's mpirun.
_INSTALL = (
    "pip install --prefix DIR oneccl-cpu==2021.16.2 oneccl-cpu-devel==2021.16.2, "
    "and set CCL_ROOT=DIR"
)


def _root() -> Path:
    return Path(os.environ.get("CCL_ROOT") or sys.prefix).absolute()


def omission(case: Case) -> str | None:
    return None if case.collective in COLLECTIVES else f"only {', '.join(COLLECTIVES)} are timed"


def _load() -> ctypes.CDLL:
    library = _root() / "lib/libccl.so.1"
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        raise OSError(f"cannot load oneCCL ({error}). Run {_INSTALL}") from None
    with tempfile.TemporaryDirectory(prefix="densecoll-") as folder:
        source, built = Path(__file__).with_suffix(".cpp"), f"{folder}/oneccl.so"
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", f"-I{_root()}/include", "-o", built]
        command = [*shlex.split(os.environ.get("CXX") or "c++"), *flags, str(source), str(library)]
        status, output = subprocess.getstatusoutput(shlex.join(command))
        if status:
            cause = next((line for line in output.splitlines() if "error" in line), output)
            raise OSError(f"cannot compile ({cause}). Set CXX to a C++ compiler, or run {_INSTALL}")
        shim = ctypes.CDLL(built)
    for function in (shim.initialize, shim.join_world, shim.run, shim.leave_world):
        function.restype = ctypes.c_char_p
    return shim


def _defaults() -> dict[str, str]:
    """The settings that oneCCL gets unless the user has set them."""
    # A worker thread would need a second core for each rank, which no other contender has.
    settings = {"CCL_ATL_TRANSPORT": "ofi", "CCL_WORKER_OFFLOAD": "0", "CCL_LOG_LEVEL": "error"}
    if len(job.hosts()) <= 1:
        settings |= {"CCL_ATL_SHM": "1", "CCL_KVS_IFACE": "lo"}
        # oneCCL opens a network provider beside shm, though ranks of one host do not use it.
        settings |= {f"FI_{name}_IFACE": "lo" for name in ("TCP", "UDP", "SOCKETS")}
        settings |= {"CCL_PROCESS_LAUNCHER": "none", "CCL_LOCAL_RANK": str(dist.get_rank())}
        settings |= {"CCL_LOCAL_SIZE": str(dist.get_world_size())}
    # oneCCL opens these by name, and the loader does not search a folder of pip's.
    bundled: dict[str, str] = {}
    if loaded := re.search(
        r"(?m)/.*/libfabric[^/]*\.so[.\d]*$", Path("/proc/self/maps").read_text()
    ):
        # An MPI has brought its own. A second libfabric in the process corrupts the heap at exit.
        settings["CCL_OFI_LIBRARY_PATH"] = loaded[0]
    else:
        bundled |= {"CCL_OFI_LIBRARY_PATH": "libfabric.so.1", "FI_PROVIDER_PATH": "libfabric"}
    if os.environ.get("CCL_ATL_TRANSPORT") == "mpi" and not _libmpi.already_loaded():
        bundled |= {"CCL_MPI_LIBRARY_PATH": "libmpi.so.12"}
    paths = {name: _root() / "lib" / file for name, file in bundled.items()}
    return settings | {name: str(path) for name, path in paths.items() if path.exists()}


def _check(error: bytes | None) -> None:
    if error:
        cause = " ".join(error.decode(errors="replace").split())
        raise OSError(f"failed in oneCCL ({cause}). CCL_LOG_LEVEL=info says more")


@functools.cache
def _shim() -> ctypes.CDLL:
    """The compiled oneccl.cpp, with its communicator made. All ranks call this together."""
    for name, value in _defaults().items():
        os.environ.setdefault(name, value)
    shim = job.on_all_ranks(_load)
    rank, size = dist.get_rank(), dist.get_world_size()
    address = torch.zeros(ctypes.c_size_t.in_dll(shim, "address_bytes").value, dtype=torch.uint8)
    pointer = ctypes.c_void_p(address.data_ptr())
    job.on_all_ranks(lambda: _check(shim.initialize(rank, pointer)))
    atexit.register(shim.leave_world)
    dist.broadcast(address, 0)
    job.on_all_ranks(lambda: _check(shim.join_world(rank, size, pointer)))
    return shim


def start(plan: Plan, device: torch.device) -> dict[str, str]:
    version = ".".join(map(str, (ctypes.c_int * 3).in_dll(_shim(), "version")))
    shown = ["CCL_ATL_TRANSPORT", "CCL_ATL_SHM", "CCL_WORKER_OFFLOAD"]
    settings = " ".join(f"{name}={os.environ[name]}" for name in shown if name in os.environ)
    return {"oneccl": f"{version} ({settings})"}


def bind(case: Case, output: torch.Tensor, input: torch.Tensor, group: None) -> Run:
    """The shim holds one call, so this replaces the last."""
    pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (input, output))
    count, function = ctypes.c_size_t(math.prod(case.shape)), _shim().run
    codes = _TYPES[case.dtype], _OPS[case.op], case.root or 0
    _shim().prepare(case.collective.encode(), *pointers, count, *codes)

    def run(keeps_tensors_alive: object = (output, input)) -> None:
        if error := function():
            _check(error)

    return run
