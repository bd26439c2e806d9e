"""The example that runs transformers' pretrained ResNet-50 on shards of an image."""

import re
import sys

import pytest

from support import launch


def test_the_example_equals_one_process():
    """On three ranks, 100 rows give uneven shards, and an empty one in the last stage."""
    example = [sys.executable, launch.ROOT / "examples" / "resnet.py", "--size", "100", "--check"]
    output = launch.run([*launch.installed()["mpich"].command(3), *example], timeout=600).check()
    found = re.search(r"34 of 100 rows. The loss is (\S+)\.\n.* is (\S+), .* by (\S+) of", output)
    assert found, output
    loss, want, error = map(float, found.groups())
    # A ReLU whose input is nearly 0 may round the other way, which only the gradients show.
    assert loss == pytest.approx(want, rel=1e-4) and error < 1e-2, output
