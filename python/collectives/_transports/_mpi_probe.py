"""Asks a loaded MPI library how it was built and set up, in ways that differ between vendors."""

import ctypes
import re
from collections.abc import Mapping
from pathlib import Path

_THREAD_MULTIPLE = 3
_RELEASE = r"(MPICH|MVAPICH|Open MPI)(?:[- ]Plus)? (?:Version\s*:\s*|v)(\d+(?:\.\d+)*)"
# Where the name lies in Open MPI's mca_base_component_t, after nine ints and two other names.
_COMPONENT_NAME_OFFSET = 9 * 4 + 16 + 32


def is_mapped(file_name: str) -> bool:
    """Whether the process has loaded a library whose file name starts so."""
    return f"/{file_name}" in Path("/proc/self/maps").read_text(errors="replace")


class Probe:
    def __init__(self, path: str) -> None:
        self.path = path
        self._library = ctypes.CDLL(path)
        text, length = ctypes.create_string_buffer(8192), ctypes.c_int()
        self._library.MPI_Get_library_version(text, ctypes.byref(length))
        self.version = text.value.decode(errors="replace")
        release = re.match(_RELEASE, self.version)
        # MPICH, MVAPICH (from 3 on, with Plus) or Open MPI. Other products have no name here.
        self.product = release[1] if release else ""
        self.release = tuple(map(int, release[2].split("."))) if release else ()
        self.is_cray = "CRAY MPICH" in self.version.upper()
        self.has_pmix = hasattr(self._library, "PMIx_Init")  # In a library that it needs.

    def says_it_supports_cuda(self) -> bool | None:
        """None if the library has no such query. Before MPI_Init, asking MPICH is fatal."""
        query = getattr(self._library, "MPIX_Query_cuda_support", None)
        return None if query is None else bool(query() == 1)

    def defines(self, function: str) -> bool:
        """Whether the function is the library's own, and not that of a library which it needs."""
        found = getattr(self._library, function, None)
        ours = self._library.MPI_Get_library_version
        return found is not None and _load_address(found) == _load_address(ours)

    def variable_for(self, cvar: str, env: Mapping[str, str]) -> str | None:
        """The environment variable that sets one of MPICH's control variables, if any does."""
        second = "MVP_" if "MVAPICH" in self.version else "MPIR_PARAM_"
        names = (prefix + cvar for prefix in ("MPIR_CVAR_", second, "MPICH_"))  # The first wins.
        return next((name for name in names if name in env), None)

    def read(self, cvar: str) -> int | None:
        """The value in force of one of MPICH's integer control variables. MPI must be running.

        MPI_T is never finalized. After MPI_T_finalize, the next MPI_T_init_thread would reset every
        control variable of the running library, and so undo what MPI_Init had decided.
        """
        mpi = self._library
        level, index, count, value = (ctypes.c_int() for _ in range(4))
        handle, name = ctypes.c_void_p(), f"MPIR_CVAR_{cvar}".encode()
        if (
            not hasattr(mpi, "MPI_T_cvar_get_index")
            or mpi.MPI_T_init_thread(_THREAD_MULTIPLE, ctypes.byref(level))
            or mpi.MPI_T_cvar_get_index(name, ctypes.byref(index))
            or mpi.MPI_T_cvar_handle_alloc(index, None, ctypes.byref(handle), ctypes.byref(count))
        ):
            return None
        failed = count.value != 1 or mpi.MPI_T_cvar_read(handle, ctypes.byref(value))
        mpi.MPI_T_cvar_handle_free(ctypes.byref(handle))
        return None if failed else value.value

    # Open MPI's globals are read directly, since its MPI_T_init_thread opens every plug-in again.

    def open_mpi_flag(self, name: str) -> bool:
        return hasattr(self._library, name) and ctypes.c_bool.in_dll(self._library, name).value

    def open_mpi_pml(self) -> str:
        """The point-to-point layer that MPI_Init chose, such as ob1 or ucx."""
        component = getattr(self._library, "mca_pml_base_selected_component", None)
        address = component and ctypes.cast(component, ctypes.c_void_p).value
        return ctypes.string_at(address + _COMPONENT_NAME_OFFSET).decode() if address else "unknown"


def _load_address(function: object) -> int | None:
    info = (ctypes.c_void_p * 4)()  # A Dl_info, whose second field is the library's address.
    ctypes.CDLL(None).dladdr(function, info)
    address: int | None = info[1]
    return address
