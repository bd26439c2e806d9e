"""Builds tests/native under sanitizers, and runs it."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import launch
from support.launch import ROOT

_ENV = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


@functools.cache
def configured(sanitizers):
    build = ROOT / "build" / f"native-{sanitizers.replace(',', '-')}"
    defines = ["-DDENSECOLL_NATIVE_TESTS=ON", f"-DDENSECOLL_SANITIZERS={sanitizers}"]
    defines.append(f"-DTORCH_ROOT={Path(torch.__file__).parent}")
    (build / "CMakeCache.txt").unlink(missing_ok=True)
    subprocess.run(
        ["cmake", "-G", "Ninja", "-S", ROOT, "-B", build, *defines], env=_ENV, check=True
    )
    return build


@pytest.mark.parametrize(
    ("name", "sanitizers"),
    [
        ("layout_test", "address,undefined"),
        ("kernels_test", "address,undefined"),
        ("shm_test", "thread"),
    ],
)
def test_under_sanitizers(name, sanitizers):
    build = configured(sanitizers)
    subprocess.run(["cmake", "--build", build, "--target", name], env=_ENV, check=True)
    # Older sanitizers cannot start where addresses are randomised as widely as new kernels do.
    command = ["setarch", "--addr-no-randomize", build / "tests" / "native" / name]
    assert "cases passed" in launch.run(command, timeout=300).check()
