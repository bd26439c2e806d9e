"""The compiled module. Importing this checks that it was built for the installed torch."""

import sys
from pathlib import Path

import torch
from torch.distributed import DistBackendError

_REBUILD = (
    f"Rebuild it from densecoll's source folder or git URL: {sys.executable} -m pip install "
    "--no-cache-dir --force-reinstall --no-deps <source>"
)


def _check_build() -> None:
    stamp = Path(__file__).with_name("_built_for.txt")
    if not stamp.exists():
        raise ImportError(f"densecoll's extension is not built in {stamp.parent}. {_REBUILD}")
    built_for = stamp.read_text().strip()
    # Loading it under another torch could crash, so this comes first.
    if built_for != str(torch.__version__):
        raise ImportError(
            f"densecoll was built for torch {built_for}, but torch {torch.__version__} is "
            f"installed. {_REBUILD}"
        )


_check_build()
try:
    import collectives._C as _C
except ImportError as error:
    raise ImportError(f"densecoll's extension does not load ({error}). {_REBUILD}") from error

__all__ = ["_C", "check_kernels", "instruction_set"]


def check_kernels(device: torch.device) -> None:
    if not _C.has_kernels(device):
        raise DistBackendError(
            f"densecoll: this build cannot move a tensor on {device}, since it was made without "
            "nvcc. Install the CUDA toolkit that matches torch, and put its nvcc on the PATH or "
            f"set CUDA_HOME. {_REBUILD}"
        )


def instruction_set(setting: str) -> str:
    """The CPU kernels that the setting `isa` selects."""
    usable = _C.instruction_sets()
    if setting not in ("auto", *usable):
        raise ValueError(
            f"densecoll: this processor cannot run the {setting} kernels. Set DENSECOLL_ISA to one "
            f"of auto, {', '.join(usable)}."
        )
    # The avx512 kernels have not yet passed the tests on a real processor.
    return next(name for name in usable if name != "avx512") if setting == "auto" else setting
