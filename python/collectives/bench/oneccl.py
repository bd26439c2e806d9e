"""`--compare oneccl`: Intel's oneCCL, called through oneccl.cpp."""

import atexit
import ctypes
import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from collectives._transports import _libmpi
from collectives.bench import contenders
from collectives.bench.contenders import Call
from collectives.bench.measure import Run
from collectives.bench.operands import Case
from collectives.bench.sweep import on_all_ranks, ranks_share_a_host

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
_MAPS = Path("/proc/self/maps")


class _Call(ctypes.Structure):
    _fields_ = (
        ("input", ctypes.c_void_p),
        ("output", ctypes.c_void_p),
        ("count", ctypes.c_size_t),
        *((name, ctypes.c_int) for name in ("collective", "type", "op", "root")),
    )


def _root() -> Path:
    return Path(os.environ.get("CCL_ROOT") or sys.prefix).absolute()


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def lack() -> str | None:
    for file in ("lib/libccl.so.1", "include/oneapi/ccl.hpp"):
        if not (_root() / file).exists():
            return f"finds no {_root() / file}. Run {_INSTALL}"
    if not shutil.which(_compiler()[0]):
        return f"needs a C++ compiler, and finds no {_compiler()[0]}. Install one, or set CXX"
    return None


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
        command = [*_compiler(), *flags, str(source), str(library)]
        ended = subprocess.run(command, capture_output=True, text=True)
        if ended.returncode:
            lines = ended.stderr.splitlines() or [f"exit status {ended.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            raise OSError(f"cannot compile its calls ({cause}). Run {_INSTALL}")
        shim = ctypes.CDLL(built)
    for function in (shim.initialize, shim.join_world, shim.run, shim.leave_world):
        function.restype = ctypes.c_char_p
    return shim


def _defaults() -> dict[str, str]:
    """The settings that oneCCL gets unless the user has set them."""
    # A worker thread would need a second core for each rank, which no other contender has.
    settings = {"CCL_ATL_TRANSPORT": "ofi", "CCL_WORKER_OFFLOAD": "0", "CCL_LOG_LEVEL": "error"}
    if ranks_share_a_host():
        settings |= {"CCL_ATL_SHM": "1", "CCL_KVS_IFACE": "lo"}
        # oneCCL opens a network provider beside shm, though ranks of one host do not use it.
        settings |= {f"FI_{name}_IFACE": "lo" for name in ("TCP", "UDP", "SOCKETS")}
        settings |= {"CCL_PROCESS_LAUNCHER": "none", "CCL_LOCAL_RANK": str(dist.get_rank())}
        settings |= {"CCL_LOCAL_SIZE": str(dist.get_world_size())}
    # oneCCL opens these by name, and the loader does not search a folder of pip's.
    bundled: dict[str, str] = {}
    if loaded := re.search(r"/.*/libfabric[^/]*\.so[.\d]*$", _MAPS.read_text(), re.MULTILINE):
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
    shim = on_all_ranks(_load)
    rank, size = dist.get_rank(), dist.get_world_size()
    address = torch.zeros(ctypes.c_size_t.in_dll(shim, "address_bytes").value, dtype=torch.uint8)
    pointer = ctypes.c_void_p(address.data_ptr())
    on_all_ranks(lambda: _check(shim.initialize(rank, pointer)))
    atexit.register(shim.leave_world)
    dist.broadcast(address, 0)
    on_all_ranks(lambda: _check(shim.join_world(rank, size, pointer)))
    return shim


def start() -> str:
    version = ".".join(map(str, (ctypes.c_int * 3).in_dll(_shim(), "version")))
    shown = ["CCL_ATL_TRANSPORT", "CCL_ATL_SHM", "CCL_WORKER_OFFLOAD"]
    return f"{version} ({' '.join(f'{n}={os.environ[n]}' for n in shown if n in os.environ)})"


def bind(call: Call) -> Run:
    function = _shim().run

    def bind_staged(staged: Call) -> Run:
        count = min(staged.input.numel(), staged.output.numel())
        arguments = _Call(
            staged.input.data_ptr(),
            staged.output.data_ptr(),
            count // dist.get_world_size() if staged.collective == "all_to_all" else count,
            COLLECTIVES.index(staged.collective),
            _TYPES[staged.input.dtype],
            _OPS[staged.op],
            staged.root,
        )
        pointer = ctypes.byref(arguments)

        def run(keeps_tensors_alive: Call = staged) -> None:
            if error := function(pointer):
                _check(error)

        return run

    return contenders.by_hand(call, call.input.dtype, bind_staged)
