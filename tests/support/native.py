"""Builds the tests' own C++."""

import fcntl
import functools
import os
import subprocess
import sys
from pathlib import Path

import torch

from support.launch import ROOT

_ENV = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
ARM_COMPILER = "aarch64-linux-gnu-g++"
_ARM = {
    "CMAKE_SYSTEM_NAME": "Linux",
    "CMAKE_SYSTEM_PROCESSOR": "aarch64",
    "CMAKE_CXX_COMPILER": ARM_COMPILER,
    "CMAKE_EXE_LINKER_FLAGS": "-static",
    "DENSECOLL_WERROR": "ON",
}


@functools.cache
def _configured(sanitizers, arm):
    kind = "arm" if arm else sanitizers.replace(",", "-") or "plain"
    name = f"tests-{kind}-torch{torch.__version__}"
    build = ROOT / "build" / name
    defines = {
        "DENSECOLL_NATIVE_TESTS": "ON",
        "DENSECOLL_CUDA": "OFF",
        "DENSECOLL_SANITIZERS": sanitizers,
        "TORCH_ROOT": Path(torch.__file__).parent,
        **(_ARM if arm else {"Python_EXECUTABLE": sys.executable}),
    }
    (build / "CMakeCache.txt").unlink(missing_ok=True)
    flags = [f"-D{name}={value}" for name, value in defines.items()]
    subprocess.run(["cmake", "-G", "Ninja", "-S", ROOT, "-B", build, *flags], env=_ENV, check=True)
    return build


@functools.cache
def built(target, sanitizers="", arm=False):
    """The build folder that holds the target. With `arm`, the target is cross-compiled."""
    (ROOT / "build").mkdir(exist_ok=True)
    with open(ROOT / "build" / f"tests-{'arm' if arm else sanitizers}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers share the folder.
        build = _configured(sanitizers, arm)
        subprocess.run(["cmake", "--build", build, "--target", target], env=_ENV, check=True)
    return build
