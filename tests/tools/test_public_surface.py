"""What the user docs show: names, arguments, settings, flags and the benchmark's JSON.

Programs and scripts rely on these lists. Add to them freely, and change or remove nothing.
"""

import dataclasses
import inspect
import json
import operator
import os
import re
import warnings
from importlib import metadata
from math import inf
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import collectives
from collectives import Info, Options, Route, _settings
from collectives.bench import plot
from collectives.cli import main
from support import launch
from test_bench import QUICK, plan_of

_FORMAT = "memory_format=torch.preserve_format"
_OP = f"op={dist.ReduceOp.SUM!r}"
_CONVERTING = "dtype=None, async_op=False"
FUNCTIONS = {
    "all_gather": f"(x, dim=0, *, group=None, out=None, sizes=None, {_FORMAT}, {_CONVERTING})",
    "reduce_scatter": (
        f"(x, dim=0, *, {_OP}, group=None, out=None, sizes=None, {_FORMAT}, {_CONVERTING})"
    ),
    "all_reduce": f"(x, *, {_OP}, group=None, out=None, wire_dtype=None, async_op=False)",
    "all_to_all": (
        f"(x, split_dim, concat_dim, *, group=None, out=None, {_FORMAT}, split_sizes=None, "
        "concat_sizes=None, async_op=False)"
    ),
    "halo_exchange": "(x, dim, width, *, group=None, sizes=None, periodic=False)",
    "ddp.bf16_hook": "(group, bucket)",
    "fsdp.enable": "(model)",
    "pack": "(x, out=None)",
    "unpack": "(flat, out)",
    "info": "(group=None)",
    "replace": "(backend, *more)",
    "from_mpi4py": "(comm, *, timeout=None, options=None)",
    "dtensor.enable": "(*, attention='gather')",
    "dtensor.redistribute": "(x, placements)",
    "dtensor.squeeze": "(x, dim=None)",
    "dtensor.interpolate": (
        "(x, size=None, scale_factor=None, mode='nearest', align_corners=None, "
        "recompute_scale_factor=None, antialias=False)"
    ),
    "dtensor.scaled_dot_product_attention": (
        "(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, "
        "enable_gqa=False, documents=None, strategy='gather')"
    ),
    "dtensor.shard_sequence": "(model, mesh, *, strategy='ring')",
}

# The first value is the default.
CHOICES = {
    "cpu": "auto shm mpi gloo",
    "cuda": "auto nccl mpi host",
    "agree": "auto always assume off",
    "reduce": "auto exact native",
    "isa": "auto avx512 avx2 neon portable",
    "shm_read": "auto on off",
    "mpi_cuda": "auto on off",
    "log": "off info debug",
}
# For each setting, what a user may write and what that means. The first is the default.
SETTINGS = {
    **{name: {word: word for word in words.split()} for name, words in CHOICES.items()},
    "host_id": {"": "", "rack 1": "rack 1", " 7": "7"},
    "workspace": {"16MiB": 16 << 20, "4M": 4 << 20, "64k": 64 << 10, "1GB": 1 << 30, "512": 512},
    "cuda_workspace": {"128MiB": 128 << 20, "256K": 256 << 10},
    "warn_after": {
        "60s": 60,
        "90": 90,
        "500ms": 0.5,
        "5min": 300,
        "1.5 h": 5400,
        "off": inf,
        "0": inf,
    },
    "libmpi": {"": "", "/opt/MPI/libmpi.so": "/opt/MPI/libmpi.so"},
}

# Each flag's spellings, and values that it takes.
BENCH_FLAGS = {
    "-N --ranks": "2",
    "-b --minbytes": "8 4K",
    "-e --maxbytes": "64M 1GiB",
    "-f --stepfactor": "2",
    "-i --stepbytes": "1M",
    "-m --message-size": "4:4096 2^4:2^20:4 128",
    "-n --iters": "5",
    "-w -x --warmup_iters": "0",
    "-d --datatype": "int8,uint8,int32,int64,float16,bfloat16,float32,float64 half,float,bf16 all",
    "-o --op": "sum,prod,min,max,avg all",
    "-c --check": "0 1",
    "-r --root": "0 all",
    "-k --root-rank": "fixed:0",
    "-g --ngpus": "1 2",
    "-t --nthreads": "1",
    "-a --average": "0 1 2 3",
    "-z --blocking": "0 1",
    "-T --timeout": "60",
    "-l --in-place": "",
    "-J --output_file": "results.json",
    "--layers": "4",
    "--direct": "",
    "--no-direct": "",
    "--layout": "contiguous,channels_last,transposed,mixed all",
    "--channels": "3,64",
    "--batch": "8,64",
    "--dim": "1,-1",
    "--image": "1024",
    "--list": "",
    "--device": "cpu cuda",
    "--compare": "gloo,mpi4py native all",
    "--json": "results.json",
    "--plot": "p.png p.svg p.pdf",
}
BENCH_TARGETS = """all_gather reduce_scatter all_reduce broadcast barrier reduce all_to_all sendrecv
    gather scatter ddp fsdp2 ddp_bf16 fsdp2_bf16 resnet50 pack"""

# By its arguments, what `densecoll bench -n 2 -w 0` wrote on two ranks at commit 7bbd9c8.
VERSION_1 = json.loads(Path(__file__).with_name("bench_version_1.json").read_text())
_VARIES = re.compile(
    r".*(_us|_gbps|_bytes|_second)|time_over_.*|loss|densecoll|torch|processor|kernels"
)


def test_names():
    exported = list(collectives.__all__)
    for module in ("ddp", "dtensor", "fsdp"):
        exported += [f"{module}.{name}" for name in getattr(collectives, module).__all__]
    assert sorted(exported) == sorted([*FUNCTIONS, "Info", "Options", "Pending", "Route"])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signature(name):
    parameters = inspect.signature(operator.attrgetter(name)(collectives)).parameters.values()
    untyped = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(untyped) == FUNCTIONS[name]


def test_fields():
    def names(kind):
        return [field.name for field in dataclasses.fields(kind)]

    assert dataclasses.asdict(Options()) == dict.fromkeys(SETTINGS)
    assert names(Info) == ["cpu", "cuda", "hosts", "messages_between_hosts", "bytes_between_hosts"]
    counters = ["packed_bytes", "passed_through_bytes", "staged_bytes"]
    assert names(Route) == ["transport", "reason", *counters]


@pytest.mark.parametrize("name", SETTINGS)
def test_setting_is_a_variable_and_an_option(name):
    with mock.patch.dict(os.environ, clear=True), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert _settings.resolve()[name] == next(iter(SETTINGS[name].values()))
        for text, value in SETTINGS[name].items():
            assert _settings.resolve(Options(**{name: text}))[name] == value
            with mock.patch.dict(os.environ, {f"DENSECOLL_{name.upper()}": text}):
                assert _settings.resolve()[name] == value


@pytest.mark.parametrize("name", CHOICES)
def test_setting_has_no_unlisted_value(name):
    with pytest.raises(ValueError, match=rf"must be one of {', '.join(CHOICES[name].split())}\.$"):
        Options(**{name: "other"})


def flags_in_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    lines = re.findall(r"^  (-\S+(?: \S+)*)", capsys.readouterr().out, re.MULTILINE)
    return set(re.findall(r"(?<!\S)--?\w[\w-]*", " ".join(lines))) - {"-h", "--help"}


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"densecoll {metadata.version('densecoll')}\n"
    assert collectives.__version__ == metadata.version("densecoll")


def test_flags(capsys):
    assert flags_in_help(capsys, "bench") == set(" ".join(BENCH_FLAGS).split())
    assert flags_in_help(capsys, "doctor") == {"--timeout"}


@pytest.mark.parametrize("spellings", BENCH_FLAGS)
def test_bench_takes_the_flags_values(spellings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    targets = {"--batch": "ddp", "--layers": "ddp", "-l --in-place": "all_reduce"}
    targets["--image"] = "resnet50"
    target = targets.get(spellings, "reduce_scatter")
    for value in BENCH_FLAGS[spellings].split() or [""]:
        first, *others = (
            plan_of("r.json", target, *f"{flag} {value}".split()) for flag in spellings.split()
        )
        assert first.targets == [target] and others == [first] * len(others)


@pytest.mark.parametrize("target", BENCH_TARGETS.split())
def test_bench_takes_the_target(target, tmp_path):
    assert plan_of(tmp_path / "r.json", target).targets == [target]


def comparable(document):
    """With its type in place of each value that depends on the run or the machine."""

    def masked(entries):
        return {key: type(v) if _VARIES.fullmatch(key) else v for key, v in entries.items()}

    rows = [masked(row) for row in document["results"]]
    return {**document, "setup": masked(document["setup"]), "results": rows}


@pytest.mark.parametrize("arguments", VERSION_1, ids=lambda arguments: arguments.split()[0])
def test_bench_writes_version_1(arguments, tmp_path):
    """Every key and row of an old file is still written, with its value."""
    path, ranks = tmp_path / "r.json", [] if "pack" in arguments else launch.Plain().command(2)
    bench = ["-m", "collectives", "bench", *arguments.split(), *QUICK, "--json", path]
    launch.run([*ranks, *launch.forked_python(*launch.SLOW_IMPORTS), *bench]).check()
    new, old = comparable(json.loads(path.read_text())), comparable(VERSION_1[arguments])
    assert new["version"] == old["version"] and new["setup"].items() >= old["setup"].items()
    backends = {row.get("backend") for row in old["results"]}
    rows = [row for row in new["results"] if row.get("backend") in backends]
    for row, old_row in zip(rows, old["results"], strict=True):
        assert {key: row[key] for key in old_row} == old_row


def test_an_old_file_of_version_1_can_be_drawn(tmp_path):
    old = VERSION_1["all_reduce -e 4K --compare gloo"]
    plot.draw(old["results"], old["setup"], tmp_path / "p.svg")
    picture = (tmp_path / "p.svg").read_text()
    assert all(words in picture for words in ["all_reduce", "gloo", "2 ranks over shm", "4 KiB"])
