"""`densecoll bench --compare deepspeed` and `--compare oneccl`."""

import importlib.util
import json
import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from collectives._harness.operations import Case
from collectives.bench import collective, contenders, deepspeed_shm, job, oneccl, plot
from collectives.cli import main
from support import launch
from test_bench import CPU, QUICK, command, plan_of

needs_oneccl = pytest.mark.skipif(
    not (oneccl._root() / "lib/libccl.so.1").exists(), reason=f"needs {oneccl._INSTALL}"
)


def run_beside(name, size, tmp_path, *flags):
    words = command(*flags, "-N", str(size), "-n1", "-w0", "--no-direct", "--compare", name)
    # The library's own logs must stay out of stdout. DeepSpeed's first use compiles its operator.
    shell = ["sh", "-c", '"$@" --json > results.json', "sh", *words]
    launch.run(shell, timeout=400, cwd=tmp_path).check()
    document = json.loads((tmp_path / "results.json").read_text())
    assert all(row["wrong"] == 0 for row in document["results"])
    assert document["setup"][name][0].isdigit()
    return document, [row for row in document["results"] if row["backend"] == name]


@needs_oneccl
def test_oneccl(tmp_path):
    flags = ["all", "-b3K", "-e3K", "-r1", "--layout", "mixed", "--channels", "4"]
    document, rows = run_beside("oneccl", 3, tmp_path, *flags, "-d", "all", "-o", "all")
    assert {row["collective"] for row in rows} == set(oneccl.COLLECTIVES)
    assert len(rows) == 8 * (3 * 5 + 3) + 1
    assert any("no oneccl row" in note for note in document["setup"]["notes"])


@needs_oneccl
def test_oneccl_shares_a_process_with_an_mpi(any_mpi, tmp_path):
    path = tmp_path / "results.json"
    flags = ["broadcast", "-e4K", *QUICK, "--compare", "oneccl,mpi4py", "--json", path]
    any_mpi.run(2, "-m", "collectives", "bench", *flags).check()
    rows = json.loads(path.read_text())["results"]
    assert {row["backend"]: row["wrong"] for row in rows} == dict.fromkeys(
        ["densecoll", "mpi4py", "oneccl"], 0
    )


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
def test_deepspeed(tmp_path):
    if not deepspeed_shm._processor_has("avx2"):
        pytest.skip("DeepSpeed's kernels need AVX2")
    before = set(Path("/dev/shm").glob("deepspeed_*_densecoll_*"))
    flags = ["all_reduce", "-b4K", "-e1M", "-f256", "--layout", "contiguous,mixed", "-o", "sum,avg"]
    _, rows = run_beside("deepspeed", 2, tmp_path, *flags, "-d", "float,bf16,half,int32")
    halves = {"bfloat16", "float16"} if deepspeed_shm._processor_has("avx512bw") else set()
    assert {row["type"] for row in rows} == {"float32", *halves}
    assert len(rows) == 8 * (1 + len(halves))
    assert set(Path("/dev/shm").glob("deepspeed_*_densecoll_*")) <= before


@pytest.mark.parametrize(
    ("extensions", "name", "dtype", "op", "count", "cause"),
    [
        (["avx2"], "all_reduce", torch.float32, "sum", 8, None),
        (["avx2", "avx512bw"], "all_reduce", torch.bfloat16, "avg", 8, None),
        (["avx2"], "all_reduce", torch.bfloat16, "sum", 8, "avx512bw, so use -d float32"),
        (["avx2"], "all_reduce", torch.float16, "sum", 8, "avx512bw, so use -d float32"),
        ([], "all_reduce", torch.float32, "sum", 8, "a processor with avx2"),
        (["avx2"], "all_reduce", torch.float64, "sum", 8, "use -d float32, bfloat16 or float16"),
        (["avx2"], "all_reduce", torch.float32, "max", 8, "-o sum or avg"),
        (["avx2"], "reduce", torch.float32, "sum", 8, "use all_reduce"),
        (["avx2"], "all_reduce", torch.float32, "sum", 1 << 29, "under 2G"),
    ],
)
def test_what_deepspeed_cannot_run(monkeypatch, extensions, name, dtype, op, count, cause):
    monkeypatch.setattr(deepspeed_shm, "_processor_has", extensions.__contains__)
    text = deepspeed_shm.omission(Case(name, dtype, "contiguous", (1, 1, 1, count), op))
    assert text is None if cause is None else cause in text


def compares_with_a_stand_in(rank, size, path):
    def run(*flags):
        plan = plan_of(path, "all_reduce", "-e4K", "--no-direct", "--compare", "deepspeed", *flags)
        return collective.run(plan, CPU, {})

    def fails_on_the_last_rank():
        if rank == size - 1:
            raise OSError("cannot load")

    def bind(case, output, input, group):
        return lambda: (dist.all_reduce(output), output.view(-1)[0].fill_(-1000))

    def has(extension):
        return extension == "avx2" or rank == 0

    start = mock.Mock(return_value={"deepspeed": "1.0"})
    stand_in = replace(contenders.CONTENDERS["deepspeed"], start=start, bind=bind)
    with mock.patch.object(deepspeed_shm, "_processor_has", has):
        with (
            mock.patch.object(deepspeed_shm, "_load", fails_on_the_last_rank),
            pytest.raises(job.Refused, match=f"deepspeed on rank {size - 1} cannot load"),
        ):
            run()
        with mock.patch.dict(contenders.CONTENDERS, deepspeed=stand_in):
            with pytest.raises(job.Refused, match=r"deepspeed has nothing to time: .* avx512bw"):
                run("-d", "bf16")
            start.assert_not_called()
            return run("-d", "bf16,float")


@pytest.mark.pools("shm")
def test_ranks_agree_on_what_a_library_runs_and_check_its_results(peers, tmp_path):
    path = tmp_path / "results.json"
    assert not any(peers.run(compares_with_a_stand_in, path)), "only densecoll's faults fail a run"
    document = json.loads(path.read_text())
    assert [(row["type"], row["backend"], row["wrong"]) for row in document["results"]] == [
        ("bfloat16", "densecoll", 0),
        ("float32", "densecoll", 0),
        ("float32", "deepspeed", peers.size),
    ]
    assert document["setup"]["deepspeed"] == "1.0"
    assert "no deepspeed row: its half types need" in document["setup"]["notes"][-1]
    rows = document["results"] + [document["results"][-1] | {"backend": "oneccl"}]
    plot.draw(rows, document["setup"] | {"ranks": 2, "transport": "shm"}, tmp_path / "p.svg")
    assert "oneccl" in (tmp_path / "p.svg").read_text()


def lacks_the_libraries(rank, size, path):
    remedies = {"deepspeed": "pip install deepspeed", "oneccl": "set CCL_ROOT=DIR"}
    with (
        mock.patch.dict("sys.modules", deepspeed=None),
        mock.patch.dict(os.environ, CCL_ROOT=str(path)),
    ):
        for name, remedy in remedies.items():
            with pytest.raises(job.Refused, match=f"^--compare {name} .*{remedy}.$"):
                collective.run(plan_of(path / "r.json", "--compare", name), CPU, {})


@pytest.mark.pools("shm")
def test_an_absent_library_gets_one_line(peers, tmp_path):
    peers.run(lacks_the_libraries, tmp_path)


def test_a_oneccl_that_does_not_load_names_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libccl.so.1").write_text("not a library")
    monkeypatch.setenv("CCL_ROOT", str(tmp_path))
    with pytest.raises(OSError, match=r"cannot load oneCCL \(.*libccl.so.1.*\). Run pip install"):
        oneccl._load()


@pytest.mark.parametrize("name", ["deepspeed", "oneccl"])
def test_the_libraries_are_for_collectives_on_cpus(capsys, name):
    for flags, text in [(["ddp"], "not one of gloo"), (["--device", "cuda"], "not one of nccl")]:
        with pytest.raises(SystemExit, match="2"):
            main(["bench", *flags, "--compare", name])
        assert text in capsys.readouterr().err
