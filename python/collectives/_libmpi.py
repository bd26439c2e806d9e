"""Finds and loads the MPI library."""

import ctypes
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from torch.distributed import DistBackendError

from collectives import _launchers
from collectives._extension import _C

_OPEN_MPI_NAMES = ["libmpi.so.40"]
# MVAPICH 4, then MPICH and its relatives, then Debian's name for MPICH.
_MPICH_NAMES = ["libmpi.so.0", "libmpi.so.12", "libmpich.so.12"]

_loaded: _C.Mpi | None = None


def _in_process() -> list[str]:
    maps = Path("/proc/self/maps").read_text(errors="replace")
    return list(
        dict.fromkeys(re.findall(r" (/(?:.*/)?libmpi[^/]*\.so[.\d]*)$", maps, re.MULTILINE))
    )


def _under(prefix: Path, names: list[str]) -> Iterator[str]:
    for folder in ("lib", "lib64", f"lib/{sysconfig.get_config_var('MULTIARCH')}"):
        yield from (str(path) for name in names if (path := prefix / folder / name).exists())


def _installed(launcher: _launchers.Launcher | None) -> Iterator[str]:
    """Beside the launcher, then in the environment, then on the system; its own family first."""
    families = [_MPICH_NAMES, _OPEN_MPI_NAMES]
    if launcher and launcher.kind.open_mpi:
        families.reverse()
    prefixes = [Path(sys.prefix), Path(site.getuserbase()), Path(sys.base_prefix)]
    if program := _launchers.program():
        prefixes.insert(0, program.parent.parent)
    # srun starts either family, so there the nearest library of any name is the likeliest.
    for names in families if program else [families[0] + families[1]]:
        for prefix in prefixes:
            yield from _under(prefix, names)
        yield from names
    yield "libmpi.so"


def _first_that_loads(files: Iterator[str] | list[str], problems: list[str]) -> _C.Mpi | None:
    for file in files:
        try:
            return _C.Mpi.load(file)
        except RuntimeError as error:
            problems.append(f"\n  {file}: {str(error).removeprefix(file + ': ')}")
    return None


def already_loaded() -> _C.Mpi | None:
    """The MPI that is in this process already, through us or through mpi4py, say."""
    return _loaded or _keep(_first_that_loads(_in_process(), []))


def load(launcher: _launchers.Launcher | None, chosen: str) -> _C.Mpi:
    """Loads MPI without initialising it. `chosen` is the setting libmpi."""
    problems: list[str] = []
    mpi = already_loaded() or _keep(
        _first_that_loads([chosen] if chosen else _installed(launcher), problems)
    )
    if mpi is None:
        raise DistBackendError(
            "densecoll: found no MPI library. Set DENSECOLL_LIBMPI to the libmpi.so of the MPI "
            "that launches the job, or `pip install mpich` and use its mpirun. Tried:"
            + "".join(problems)
        )
    return mpi


def _keep(mpi: _C.Mpi | None) -> _C.Mpi | None:
    global _loaded
    _loaded = mpi
    if mpi and not mpi.is_open_mpi and not Path(mpi.path).name.startswith("libmpi.so.12"):
        # Lets mpi4py's wheel, which asks for MPICH by name, share this library.
        ctypes.CDLL(str(Path(__file__).with_name("libmpich_alias.so")))
    return mpi
