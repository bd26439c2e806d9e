"""The command lines of nccl-tests and of the OSU micro-benchmarks."""

import json
import re
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from collectives.bench import arguments, collective, measure
from collectives.cli import main
from support import launch
from test_bench import CPU, command

K, M = 1 << 10, 1 << 20


def read(line):
    return arguments.read(line.split())


def doubling(first, last):
    return [first << shift for shift in range((last // first).bit_length())]


MEANINGS = {
    "all_reduce -b 8 -e 128M -f 2 -g 1": {"sizes": doubling(8, 128 * M), "ranks": 1},
    "./build/all_reduce_perf -b 8 -e 1K -f 2 -g 4 -t 2 -n 100 -w 7 -c 0 -d half -o max": {
        "targets": ["all_reduce"],
        "sizes": doubling(8, K),
        "ranks": 8,
        "iterations": 100,
        "warmups": 7,
        "check": 0,
        "dtypes": [torch.float16],
        "ops": ["max"],
        "average": 1,
        "direct": False,
        "message_sizes": None,
    },
    "alltoall_perf": {"targets": ["all_to_all"], "sizes": [32 * M]},
    "broadcast_perf -b 30M -r 1 -g 2": {"sizes": [30 * M, 31 * M, 32 * M], "root": 1},
    "gather_perf -i 8M -b 16M -m 1 -x 0": {"sizes": [16 * M, 24 * M, 32 * M], "warmups": 2},
    "allreduce -b 1000 -e 3500 -i 1000": {"sizes": [1000, 2000, 3000], "iterations": 20},
    "allreduce -b 8 -e 32 -f 2 -i 0": {"sizes": [8, 16, 32], "iterations": 20},
    "allreduce -e 3M -b 1M -f 1": {"sizes": [M, 2 * M, 3 * M]},
    "sendrecv_perf -G 0 -R 0 -p 1 -z 1 -a 3 -T 90 -c 5": {
        "blocking": 1,
        "average": 3,
        "timeout": timedelta(seconds=90),
        "check": 5,
    },
    "osu_allreduce": {"sizes": doubling(1, M), "dtypes": [torch.int32], "average": 1},
    "osu_bcast -m 4:4096 -i 1000 -x 200 -f -c -k fixed:1": {
        "targets": ["broadcast"],
        "sizes": doubling(4, 4 * K),
        "iterations": 1000,
        "warmups": 200,
        "check": 1,
        "dtypes": [torch.int8],
        "root": 1,
        "message_sizes": (4, 4 * K, 2),
    },
    "osu_reduce_scatter_block -m 2^4:2^8:4 -T mpi_float -M 1073741824": {
        "targets": ["reduce_scatter"],
        "sizes": [16, 64, 256],
        "dtypes": [torch.float32],
    },
    "-f osu_allgather -m 128 -d cuda": {
        "targets": ["all_gather"],
        "sizes": doubling(1, 128),
        "device": "cuda",
    },
    "osu_allreduce --iterations 9 --warmup=3 --type all --validation=log:x -u 4 --full": {
        "iterations": 9,
        "warmups": 3,
        "dtypes": [torch.int8, torch.int32, torch.float32],
    },
    "-J osu_run allreduce -e4K --json=/tmp/all_reduce_perf": {"sizes": [4 * K], "average": 3},
    "osu_scatter -m 0:4": {"sizes": [1, 2, 4]},
    "osu_reduce -l -m 262144:": {"sizes": doubling(256 * K, M)},
    "osu_allreduce -b 8 -e 8 -i 50": {"sizes": [8], "iterations": 50},
    "allreduce -i 50 -x 5": {"iterations": 50, "warmups": 5, "dtypes": [torch.float32]},
    "allreduce -m 4096 -i 50": {"sizes": doubling(1, 4 * K), "iterations": 50},
    "allreduce bcast -e 64K": {"sizes": [4 * K, 16 * K, 64 * K], "direct": True},
}


@pytest.mark.parametrize("line", MEANINGS)
def test_meaning(line):
    plan = read(line)
    assert {name: getattr(plan, name) for name in MEANINGS[line]} == MEANINGS[line]


def test_notes_say_how_a_shared_letter_was_read():
    assert read("allreduce -i 64").notes == ["-i 64 is the number of timed calls, as in OSU."]
    step, overridden = read("allreduce -b 8 -e 1K -i 64 -f 2").notes
    assert step == "-i 64 is the step between sizes in bytes, as in nccl-tests."
    assert "-f overrides" in overridden


@pytest.mark.parametrize(("gpus", "device"), [(0, "cpu"), (8, "cuda")])
def test_nccl_tests_lines_use_gpus_where_there_are_any(gpus, device):
    with mock.patch("torch.cuda.device_count", return_value=gpus):
        assert read("all_reduce -g 2").device == read("all_reduce_perf").device == device
        assert bool(read("all_reduce -g 2").notes) == (device == "cpu")
        assert read("all_reduce -g 2 --device cpu").device == read("all_reduce").device == "cpu"


REFUSALS = {
    "all_reduce_perf -m 4": "--agg_iters is not supported: calls are not grouped",
    "all_reduce_perf -G 10": "-G is not supported",
    "all_reduce_perf -x 1": "--cta_policy is not supported",
    "all_reduce_perf -R 2": "-R is not supported",
    "all_reduce_perf -d uint32": "'uint32' is not one of int8",
    "all_reduce -b 8 -e 128M -i 100": "make over 10000 sizes",
    "all_reduce -b 1G -e 1G -i 0": "steps of 0 bytes",
    "all_reduce -e 0": "at least 1 byte",
    "broadcast -N 2 -r 2": "the root is 2, but the ranks are 0 to 1",
    "osu_allreduce -z": "--tail-lat is not supported",
    "allreduce -z50,99": "--tail-lat is not supported",
    "osu_allreduce -i 8192:1000:100": "--iters: '8192:1000:100' is not a whole number",
    "osu_allreduce -m 8:4": "MIN at most MAX",
    "osu_allreduce -m 4:8 -b 4": "not both",
    "osu_allreduce -d rocm": "invalid choice: 'rocm'",
    "osu_gather -k rotate": "'rotate' is not fixed:RANK, a rank or all",
    "osu_allgather -l": "only all_reduce and reduce are timed in place",
    "osu_latency": "sendrecv times messages",
    "osu_iallreduce": "'iallreduce' is not one of",
    "osu_bcast all_reduce_perf": "not both",
    "all_reduce -Q 1": "unrecognized arguments: -Q",
}


@pytest.mark.parametrize("line", REFUSALS)
def test_what_cannot_be_honoured_gets_one_line(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *line.split()])
    (message,) = capsys.readouterr().err.splitlines()
    assert REFUSALS[line] in message


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("allreduce -g 8", "start 8 times as many processes"),
        ("allgather -e 4", "less than one element for each rank"),
        ("allreduce --json /no/such/folder/r.json", "cannot write"),
    ],
    ids=["flag", "sizes", "file"],
)
def test_a_job_says_it_once(any_mpi, line, text):
    ended = any_mpi.run(2, "-m", "collectives", "bench", *line.split())
    assert ended.status != 0 and ended.output.count(text) == 1, ended.output
    assert "usage" not in ended.output and "Traceback" not in ended.output


def test_starts_the_ranks_of_g_and_ends_with_the_mean_bandwidth(tmp_path):
    line = "all_reduce_perf -b 1000 -e 3000 -i 1000 -g 2 -n 5 --device cpu -J r.json"
    output = launch.run(command(*line.split()), cwd=tmp_path).check()
    document = json.loads((tmp_path / "r.json").read_text())
    rows = document["results"]
    assert document["setup"]["ranks"] == 2
    assert [(row["size"], row["count"]) for row in rows] == [(1000, 250), (2000, 500), (3000, 750)]
    assert all(row["least_us"] <= row["time_us"] <= row["greatest_us"] for row in rows)
    assert "# -i 1000 is the step between sizes in bytes" in output
    (mean,) = re.findall(r"^# Avg bus bandwidth +: (\S+)", output, re.MULTILINE)
    assert float(mean) == pytest.approx(sum(row["busbw_gbps"] for row in rows) / 3, abs=1e-4)


def runs(rank, size, line):
    assert collective.run(read(line), CPU, {}) == 0


@pytest.mark.pools("shm")
def test_sizes_count_what_osu_counts(peers, tmp_path):
    path, by_part = tmp_path / "r.json", ["allgather", "alltoall", "gather", "scatter"]
    programs = " ".join(f"osu_{name}" for name in [*by_part, "reduce_scatter", "bcast"])
    peers.run(runs, f"{programs} -m 240:240 -i 1 -x 0 --json {path}")
    rows = json.loads(path.read_text())["results"]
    assert [row["message_size"] for row in rows] == [240] * 6
    assert [row["size"] for row in rows] == [240 * peers.size] * 4 + [240] * 2


def counts_barriers(rank, size):
    def barriers(blocking):
        with mock.patch.object(dist, "barrier", wraps=dist.barrier) as barrier:
            measure.timings([lambda: None], read(f"-n 10 -w 0 -z {blocking}"), CPU)
        return barrier.call_count

    assert [barriers(blocking) for blocking in range(3)] == [5, 5 + 10, 5]


@pytest.mark.pools("shm")
def test_blocking_calls_end_in_a_barrier(peers):
    peers.run(counts_barriers)
