"""The examples that train. Each prints its loss beside that of a single process."""

import re

import pytest

from support.launch import ROOT


def assert_same_losses(output, prefix, tolerance):
    found = re.findall(rf"^{prefix}step \d: loss (\S+), in one process (\S+)$", output, re.M)
    assert len(found) == 5, output
    losses, wanted = ([float(text) for text in column] for column in zip(*found, strict=True))
    assert losses == pytest.approx(wanted, rel=tolerance)
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("example", "transport", "tolerance"),
    # Of bfloat16 beside float32, and of the TF32 that GPUs use for convolutions.
    [("fsdp.py", "mpi", 5e-3), ("pipeline.py", "auto", 1e-3)],
)
def test_example_trains_as_one_process_does(any_mpi, example, transport, tolerance):
    ended = any_mpi.run(2, ROOT / "examples" / example, env={"DENSECOLL_CPU": transport})
    assert_same_losses(ended.check(), "", tolerance)


def test_vision_transformer_trains_as_one_process_does(any_mpi):
    example = ROOT / "examples" / "vision_transformer.py"
    output = any_mpi.run(2, example, env={"DENSECOLL_CPU": "auto"}).check()
    for kind in ("tensor", "context"):
        assert_same_losses(output, f"{kind} parallel, ", 1e-4)
