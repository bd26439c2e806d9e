"""Each row of the benchmark times what it says, and says how far it can be trusted."""

import functools
import json
import math
import os
import time
from unittest import mock

import pytest
import torch

from collectives._harness import operations, tensors
from collectives.bench import noise, plot, sweep
from collectives.bench.measure import summary, timings
from collectives.bench.report import TIMES, Report
from collectives.cli import main
from test_bench import CPU, QUICK, plan_of


def order_in_memory(x):
    return [dim for dim in sorted(range(4), key=x.stride, reverse=True) if x.size(dim) > 1]


@pytest.mark.parametrize("layout", tensors.LAYOUTS)
def test_a_shape_really_has_its_layout(layout):
    for channels in (None, 1, 3, 64):
        for count in [*range(1, 300), 1021, 4099 * 2, 250_007, 1 << 22]:
            if not (shape := sweep.shape_for(count, channels, layout)):
                assert count < 8 * (channels or 1) or channels == 1
                continue
            assert channels in (None, shape[1]) and math.prod(shape) <= count
            x = tensors.Operand(layout, shape, torch.int8, torch.device("meta")).tensor
            assert x.is_contiguous() == (layout == "contiguous"), shape
            if layout in ("channels_last", "channel_slice"):
                assert order_in_memory(x)[-1] == 1 and order_in_memory(x) != [0, 1], shape


def test_sizes_are_exact_unless_the_channels_or_the_layout_forbid():
    for count in [*range(1, 3000), 250_007, 10**9]:
        assert math.prod(sweep.shape_for(count, None)) == count
    assert sweep.shape_for(250, None, "channels_last") == (1, 50, 1, 5)
    assert sweep.shape_for(251, None, "channels_last") == (1, 50, 1, 5)
    assert sweep.shape_for(250, 64, "channels_last") == (1, 64, 1, 3)
    assert sweep.shape_for(1 << 24, None, "reversed") == (64, 64, 64, 64)


def packs(capsys, *flags):
    assert main(["bench", "pack", *flags, *QUICK, "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    return [row["size"] for row in document["results"][::2]], document["setup"]["notes"]


def test_sizes_that_cannot_be_timed_are_left_out_and_named(capsys):
    assert packs(capsys, "-b", "1", "-e", "32", "-f", "2", "--layout", "channels_last") == (
        [16, 32],
        [
            "Left out 1 to 2 B: less than one element.",
            "Left out 4 to 8 B: no tensor of that size is channels_last.",
        ],
    )
    sizes, (note,) = packs(capsys, "-b", "8", "-e", "13", "--stepbytes=1", "--layout=contiguous")
    assert sizes == [8, 12] and "rounded down" in note
    with mock.patch.object(sweep, "_free_memory", return_value=4 << 10):
        assert packs(capsys, "-b", "1K", "-e", "4K", "--layout", "contiguous") == (
            [1024],
            ["Left out 4096 B: too large for the free memory."],
        )


def test_timing():
    by_rank = [[10, 12, 11], [20, 14, 32]]
    assert summary(by_rank, [0.1, 0.2], 3) == {
        "time_us": 20,
        "least_us": 10,
        "greatest_us": 32,
        "spread": (32 - 14) / 20,
        "waiting_share": 0.2,
    }
    assert [summary(by_rank, [0], average)["time_us"] for average in range(3)] == [11, 15.5, 11]
    assert summary([[10], [20]], [0], 3)["spread"] is None


@pytest.mark.parametrize("op", operations.OPS)
@pytest.mark.parametrize("size", [2, 17, 600])
def test_results_are_exact_in_any_type_and_have_a_share_of_every_rank(op, size):
    case = operations.Case("all_reduce", torch.bfloat16, "contiguous", (1, 4, 30, 50), op)
    with mock.patch.multiple(torch.distributed, get_rank=lambda: 0, get_world_size=lambda: size):
        operands = operations.Operands(case, CPU)
        parts = torch.stack([operands._part(sender, 0) for sender in range(size)])
        assert (parts > 1).flatten(1).any(1).all()
        total = functools.reduce(operations.OPS[op][1], parts.to(torch.bfloat16))
        output = operands._output.fill(total.float() / size if op == "avg" else total)
        assert operands.count_wrong() == 0
        output[0, 1, 2, 3] *= 2
        assert operands.count_wrong() == 1


def row_of(size, rounds, waiting_share=0, backend="densecoll"):
    timing = summary([rounds], [waiting_share], 3)
    return {"collective": "all_reduce", "backend": backend, "size": size, "wrong": 0, **timing}


@pytest.mark.parametrize(
    ("setup", "rows", "warning"),
    [
        ({"cores": 2, "busy_cores": 0.2}, [row_of(8, [10, 12]), row_of(64, [9, 10], 0.05)], None),
        ({"cores": 128, "busy_cores": 2}, [row_of(8, [90], 0.5, "gloo"), row_of(64, [9])], None),
        ({"cores": 2, "busy_cores": 1.5}, [], "other work keeps 1.5 of its 2 cores busy"),
        ({}, [row_of(8, [10, 11], 0.4)], "waited for a core, for up to 40% of the time"),
        ({}, [row_of(8, [10, 11, 30]), row_of(64, [10, 11])], "over 50% in 1 of 2 rows"),
        (
            {},
            [row_of(64 << 10, [1060]), row_of(256 << 10, [900]), row_of(1 << 20, [327])],
            "65536 B took 1060 us, but 1048576 B only 327 us (all_reduce, densecoll)",
        ),
    ],
)
def test_warnings(capsys, tmp_path, setup, rows, warning):
    report = Report(plan_of(tmp_path / "r.json"), CPU, setup, TIMES)
    report.add("all_reduce", rows)
    assert report.end("Wrong") == 0
    lines = capsys.readouterr().out.splitlines()
    printed = [line.removeprefix("# Warning: ") for line in lines if "Warning" in line]
    assert printed == json.loads((tmp_path / "r.json").read_text())["warnings"]
    assert [warning in line for line in printed] == ([True] if warning else [])
    assert sum(line.endswith("!") for line in lines) == ("over 50%" in (warning or ""))


def test_load_and_the_wait_for_a_core_follow_the_kernels_counters():
    stat = [f"cpu {busy} 0 0 {idle} 5 0 0 0 0 0\n" for busy, idle in ((100, 700), (130, 710))]
    plan, waits = plan_of("r.json"), [f"9 {waited} 3" for waited in (1000, 1100, 2000, 2700)]
    with (
        mock.patch.object(noise.Path, "read_text", side_effect=[*stat, *waits]),
        mock.patch.object(noise.Path, "exists", return_value=True),
        mock.patch.object(os, "cpu_count", return_value=8),
        mock.patch.object(time, "perf_counter_ns", side_effect=[5000, 6000, 8000, 9000]),
    ):
        assert noise.load() == {"cores": 8, "busy_cores": 6}
        assert timings([lambda: None], plan, CPU)[0]["waiting_share"] == 0.4


def test_channels_that_follow_from_the_size_do_not_split_a_line(tmp_path):
    same = {"type": "int8", "layout": "contiguous", "redop": "sum", "busbw_gbps": 1}
    rows = [{**row_of(c, [1]), **same, "channels": c, "extra_bytes": 0} for c in (2, 64)]
    setup = {"ranks": 2, "transport": "shm", "processor": "any"}
    for chosen in ({}, {"channels": "up to 64"}):
        plot.draw(rows, setup | chosen, tmp_path / "p.svg")
        assert ("C=64" in (tmp_path / "p.svg").read_text()) == (not chosen)
