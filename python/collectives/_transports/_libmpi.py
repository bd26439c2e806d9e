"""Finds and loads the MPI library."""

import contextlib
import ctypes
import itertools
import re
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from torch.distributed import DistBackendError

from collectives._bootstrap import _launchers
from collectives._extension import _C
from collectives._transports import _cray, _ipc_cache

_OPEN_MPI_NAMES = ["libmpi.so.40"]
# MVAPICH 4, then MPICH and its relatives, then Debian's name for MPICH.
_MPICH_NAMES = ["libmpi.so.0", "libmpi.so.12", "libmpich.so.12"]
_FOLDERS = ["lib", "lib64", f"lib/{sysconfig.get_config_var('MULTIARCH')}"]

_loaded: _C.Mpi | None = None
_origin = "already in the process"


class Unusable(DistBackendError):
    """There is no MPI library, or it cannot start here. That is no fault if none is needed."""


def origin() -> str:
    """How the loaded library was found."""
    return _origin


def names_for(open_mpi: bool | None) -> list[str]:
    """The file names of a family's libraries, or with None, of both."""
    if open_mpi is None:
        return _MPICH_NAMES + _OPEN_MPI_NAMES
    return _OPEN_MPI_NAMES if open_mpi else _MPICH_NAMES


def already_loaded() -> _C.Mpi | None:
    """The MPI that is in this process already, through us or through mpi4py, say."""
    if _loaded:
        return _loaded
    maps = Path("/proc/self/maps").read_text(errors="replace")
    return _first(re.findall(r" (/(?:.*/)?libmpi[^/]*\.so[.\d]*)$", maps, re.MULTILINE))


def load(launcher: _launchers.Launcher | None, chosen: str) -> _C.Mpi:
    """Loads MPI without initialising it. `chosen` is the setting libmpi."""
    global _origin
    if mpi := already_loaded():
        return mpi
    names = names_for(launcher.kind.open_mpi if launcher else None)
    found = (chosen, "from DENSECOLL_LIBMPI") if chosen else nearest(names, _launchers.program())
    _cray.load_gtl(found[0] if found else "")
    # A library that is there but does not load is an error: the next one would be another MPI.
    if found:
        file, where = found
        try:
            mpi, _origin = _load(file), where
            return mpi
        except RuntimeError as error:
            raise DistBackendError(
                f"densecoll: cannot load the MPI library {file}: {error}. Set DENSECOLL_LIBMPI to "
                "the libmpi.so of the MPI that launches the job. If a dependency is the trouble, "
                "put that MPI's lib folder on LD_LIBRARY_PATH."
            ) from None
    if mpi := _first([*names, "libmpi.so"]):
        _origin = "on the system's library path"
        return mpi
    raise Unusable(
        f"densecoll: found no MPI library ({', '.join(names)}) beside the launcher, in the Python "
        "environment or on the system. Set DENSECOLL_LIBMPI to the libmpi.so of the MPI that "
        "launches the job, or `pip install mpich` and use its mpirun."
    )


def nearest(names: list[str], program: Path | None) -> tuple[str, str] | None:
    """The library beside a launcher's program, or else the Python environment's, and which."""
    places = [(program.parent.parent, "beside the launcher")] if program else []
    for python in (sys.prefix, site.getuserbase(), sys.base_prefix):
        places.append((Path(python), "in the Python environment"))
    for (prefix, where), folder, name in itertools.product(places, _FOLDERS, names):
        if (file := prefix / folder / name).exists():
            return str(file), where
    return None


def _first(files: Iterable[str]) -> _C.Mpi | None:
    for file in files:
        with contextlib.suppress(RuntimeError):
            return _load(file)
    return None


def _load(file: str, replaced: frozenset[str] = frozenset()) -> _C.Mpi:
    global _loaded
    try:
        _loaded = _C.Mpi.load(file)
    except RuntimeError as error:
        # An MPI from conda brings its own libcurl, say, which needs a newer OpenSSL than the one
        # that a Python from elsewhere has loaded by now. The system's libcurl suits that one.
        clash = re.search(r"version .* not found \(required by .*/([^/]+)\)", str(error))
        if not clash or clash[1] in replaced or clash[1].startswith("libmpi"):
            raise
        try:
            ctypes.CDLL(clash[1])
        except OSError:
            raise error from None
        return _load(file, replaced | {clash[1]})
    if not _loaded.is_open_mpi and not Path(_loaded.path).name.startswith("libmpi.so.12"):
        # Lets mpi4py's wheel, which asks for MPICH by name, share this library.
        ctypes.CDLL(str(Path(__file__).parents[1] / "libmpich_alias.so"))
    # Here and not beside MPI_Init, since mpi4py may be the one to call that.
    if not _loaded.initialized:
        _ipc_cache.turn_off(_loaded.path)
    return _loaded
