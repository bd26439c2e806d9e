"""Whether an MPI takes device pointers. A wrong yes is a crash, and a wrong no is only slow."""

import ctypes
import os
import re
from collections.abc import Mapping


def detect(library: str, setting: str, env: Mapping[str, str] = os.environ) -> tuple[bool, str]:
    """The answer, and why. MPI must be initialised: before that, asking MPICH is fatal."""
    if setting != "auto":
        return setting == "on", f"DENSECOLL_MPI_CUDA is {setting}"
    mpi = ctypes.CDLL(library)
    version = _full_version(mpi)
    query = getattr(mpi, "MPIX_Query_cuda_support", None)
    says_yes = query is not None and query() == 1
    said = f"MPIX_Query_cuda_support {'is missing' if query is None else 'says no'}"

    def switch(name: str) -> bool | None:
        value = env.get(name, "").strip().lower()
        return value not in ("0", "no", "off", "false") if value else None

    # These have a switch. Their queries are missing, or have said no when it was on.
    if "CRAY MPICH" in version.upper():
        name, built, needs_switch = "MPICH_GPU_SUPPORT_ENABLED", True, True
    elif "MVAPICH" in version:
        needs_switch = "MVAPICH2" in version
        name = "MV2_USE_CUDA" if needs_switch else "MVP_ENABLE_GPU"
        pattern = r"MVAPICH2?[- ](GDR|Plus)|--(enable|with)-cuda(?!=no)\b"
        built = says_yes or re.search(pattern, version, re.IGNORECASE) is not None
    else:
        return says_yes, "MPIX_Query_cuda_support says yes" if says_yes else said
    if not built:
        return False, f"{said}, and the library was not built for CUDA"
    if switch(name) is not None:
        return bool(switch(name)), f"{name} is {env[name].strip()}"
    if says_yes and not needs_switch:
        return True, "MPIX_Query_cuda_support says yes"
    return False, f"{name}=1 is not set"


def _full_version(mpi: ctypes.CDLL) -> str:
    text, length = ctypes.create_string_buffer(8192), ctypes.c_int()
    mpi.MPI_Get_library_version(text, ctypes.byref(length))
    return text.value.decode(errors="replace")
