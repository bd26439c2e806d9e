"""The kernels for instruction sets that this processor may lack."""

import platform
import re
import shutil
import subprocess

import pytest

from collectives._extension import _C
from support import launch, native


def test_neon_under_emulation(request):
    if not (shutil.which(native.ARM_COMPILER) and shutil.which("qemu-aarch64")):
        absent = pytest.fail if request.config.getoption("--full") else pytest.skip
        absent("needs Debian's packages g++-aarch64-linux-gnu and qemu-user")
    program = native.built("kernels_test", arm=True) / "tests" / "native" / "kernels_test"
    ended = launch.run(["qemu-aarch64", "-cpu", "neoverse-n1", program, "neon"], timeout=400)
    assert "neon: all cases passed" in ended.check()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX is for x86-64")
def test_avx_stays_inside_the_loops():
    """The linker keeps one copy of an inline function, which every processor has to run."""
    listing = subprocess.check_output(
        ["objdump", "-d", "--no-show-raw-insn", _C.__file__], text=True
    )
    functions = dict(re.findall(r"^\w+ <(_Z\S+)>:\n((?:.+\n)*?(?:.*:\t[vk].*\n))", listing, re.M))
    assert functions, "the extension has no symbols, or no AVX code"
    # This is how a name in the unnamed namespace of densecoll::cpu is mangled.
    assert [name for name in functions if "3cpu12_GLOBAL__N_1" not in name] == []
