"""Builds tests/native under sanitizers, and runs it."""

import pytest

from support import launch, native

PROGRAMS = [
    ("layout_test", "address,undefined"),
    ("kernels_test", "address,undefined"),
    ("cuda_test", "address,undefined"),
    ("shm_test", "thread"),
]


@pytest.mark.parametrize(("name", "sanitizers"), PROGRAMS)
def test_under_sanitizers(name, sanitizers):
    build = native.built(name, sanitizers)
    # Older sanitizers cannot start where addresses are randomised as widely as new kernels do.
    command = ["setarch", "--addr-no-randomize", build / "tests" / "native" / name]
    assert "cases passed" in launch.run(command, timeout=300).check()
