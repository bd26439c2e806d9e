"""Builds tests/native under ASan and UBSan, and runs it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.launch import ROOT


@pytest.fixture(scope="module")
def programs():
    build = ROOT / "build" / "native"
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    defines = ["-DDENSECOLL_NATIVE_TESTS=ON", f"-DTORCH_ROOT={Path(torch.__file__).parent}"]
    (build / "CMakeCache.txt").unlink(missing_ok=True)
    for command in (["-G", "Ninja", "-S", ROOT, "-B", build, *defines], ["--build", build]):
        subprocess.run(["cmake", *command], env=env, check=True)
    return build / "tests" / "native"


@pytest.mark.parametrize("name", ["layout_test", "kernels_test"])
def test_under_sanitizers(programs, name):
    result = subprocess.run([programs / name], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "cases passed" in result.stdout
