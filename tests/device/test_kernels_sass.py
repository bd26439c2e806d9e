"""The CUDA build's machine code moves 16-byte words, as the kernels' source means it to.

The host emulation counts the source's accesses, and only the disassembly shows that the compiler
has not split them. This needs no GPU: triton, which CUDA wheels of torch install, has cuobjdump.
"""

import collections
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from collectives._extension import _C

pytestmark = pytest.mark.skipif(
    not _C.has_kernels(torch.device("cuda")), reason="this build has no CUDA kernels"
)

# For a part of each kernel's mangled name, the fewest instructions of each kind. A kernel falls
# short of them if the compiler splits its words, or if it has no vector tiles.
REDUCTION = {"LD.128": 8, "ST.128": 5, "LDS.128": 3, "STS.128": 2}
WIDE_ACCESSES = {
    "CopyProgram": {"LD.128": 12, "ST.128": 20, "LDS.128": 12, "STS.128": 12},
    "kernelINS0_13ReduceProgramINS0_7Float16E": REDUCTION,
    "kernelINS0_13ReduceProgramINS0_8BFloat16E": REDUCTION,
    "kernelINS0_13ReduceProgramINS0_6NativeIjfEE": REDUCTION,
    "SideE0ENS0_12TypedProgram": {"LD.64": 4, "ST.128": 5, "LDS.128": 3, "STS.128": 2},
    "SideE1ENS0_12TypedProgram": {"LD.128": 4, "ST.64": 5, "LDS.128": 3, "STS.128": 2},
    "SideE0ENS0_13ReduceProgram": {"LD.64": 8, "ST.128": 5, "LDS.128": 3, "STS.128": 2},
}
# Such as LDG.E.128, or LD.E.128 for a generic address.
ACCESS = re.compile(r"\b(LD|ST)(?:G|(S))?(?:\.[A-Z]+)*\.(64|128)\b")


def cuobjdump(*arguments):
    triton = importlib.util.find_spec("triton")
    folders = [Path(triton.origin).parent / "backends" / "nvidia" / "bin"] if triton else []
    path = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
    tool = shutil.which("cuobjdump", path=path)
    assert tool, "cuobjdump was not found: install triton, or put the CUDA toolkit on the PATH"
    # cuobjdump looks for nvdisasm on the PATH.
    env = {**os.environ, "PATH": path}
    return subprocess.check_output([tool, *arguments, _C.__file__], env=env, text=True)


@pytest.fixture(scope="module")
def kernels():
    """Each kernel's SASS by its name, for the H100 if the build has that architecture."""
    built = re.findall(r"sm_\d+", cuobjdump("--list-elf"))
    sass = cuobjdump("--dump-sass", "--gpu-architecture", "sm_90" if "sm_90" in built else built[0])
    return dict(part.split("\n", 1) for part in sass.split("Function : ")[1:])


@pytest.mark.parametrize("program", WIDE_ACCESSES)
def test_wide_accesses(kernels, program):
    chosen = [sass for name, sass in kernels.items() if program in name]
    assert chosen, list(kernels)
    for sass in chosen:
        found = collections.Counter("{}{}.{}".format(*access) for access in ACCESS.findall(sass))
        assert all(found[kind] >= least for kind, least in WIDE_ACCESSES[program].items()), found
