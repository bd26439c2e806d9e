import contextlib
import io
import json
import os
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import collectives
from collectives._extension import _C
from collectives._harness.operations import COLLECTIVES
from collectives.bench import arguments, collective, contenders, plot, training
from collectives.bench import ranks as bench_ranks
from collectives.cli import main
from support import launch

QUICK = ["-n", "2", "-w", "0"]
CPU = torch.device("cpu")
X86 = "neon" not in _C.instruction_sets()


def command(*flags):
    return [*launch.forked_python(), "-m", "collectives", "bench", *flags]


def plan_of(path, *flags):
    return arguments.read([*flags, *QUICK, "--json", str(path)])


def measures(rank, size, path, *flags):
    assert bench_ranks.measure(plan_of(path, *flags)) == 0


def rows_of(pool, tmp_path, *flags):
    pool.run(measures, tmp_path / "results.json", *flags)
    return json.loads((tmp_path / "results.json").read_text())["results"]


@pytest.mark.pools("mpich")
def test_collectives_beside_their_peers(peers, tmp_path):
    flags = ["-b", "96", "-e", "96K", "-f", "1024", "-d", "half,int32", "-o", "all"]
    rows = rows_of(peers, tmp_path, *flags, "--layout", "mixed", "--compare", "gloo,mpi4py")
    assert len(rows) == (2 * 2 * (1 + 5 + 5 + 1) + 1) * 3 + 2 * 2 * (1 + 5 + 5)
    assert {row["size"] for row in rows} == {0, 96, 96 << 10}
    assert all(row["wrong"] == 0 for row in rows)


@pytest.mark.pools("shm")
def test_bandwidths_follow_nccl_tests(peers, tmp_path):
    *rows, barrier = rows_of(peers, tmp_path, "-b", "48K", "-e", "48K", "-c0", "--no-direct")
    assert (barrier["collective"], barrier["size"], barrier["busbw_gbps"]) == ("barrier", 0, 0)
    away = 1 - 1 / peers.size
    want = {
        "all_gather": (12288 // peers.size, away),
        "reduce_scatter": (12288 // peers.size, away),
        "all_reduce": (12288, 2 * away),
        "broadcast": (12288, 1),
    }
    assert [row["collective"] for row in rows] == list(want)
    for row in rows:
        count, factor = want[row["collective"]]
        assert (row["size"], row["count"], row["wrong"]) == (48 << 10, count, None)
        assert row["algbw_gbps"] == pytest.approx(row["size"] / row["time_us"] / 1000)
        assert row["busbw_gbps"] == pytest.approx(row["algbw_gbps"] * factor)


def test_extra_memory_is_the_workspace_and_not_the_tensor(any_mpi, tmp_path):
    flags = ["-b", "64M", "-c", "0", "--layout", "mixed", "--compare", "mpi4py"]
    path = tmp_path / "results.json"
    output = any_mpi.run(2, "-m", "collectives", "bench", *QUICK, *flags, "--json", path).check()
    rows = json.loads(path.read_text())["results"]
    # With torch 2.15, nanobind reports leaks as a forked rank exits.
    assert sum(not re.match("#| - |.*nanobind", line) for line in output.splitlines()) == len(rows)
    for row in rows[:-2]:
        ours = row["backend"] in ("densecoll", "direct")
        assert row["extra_bytes"] < 24 << 20 if ours else row["extra_bytes"] > 60 << 20


@pytest.mark.pools("shm")
@pytest.mark.models(usually="shm-2", size=2)
def test_training_steps_beside_gloo(peers, tmp_path):
    rows = rows_of(peers, tmp_path, "ddp", "fsdp2", "-e", "256K", "--batch", "2,5")
    assert [(row["parallelism"], row["batch"], row["backend"]) for row in rows] == [
        (parallelism, batch, backend)
        for parallelism in ("ddp", "fsdp2")
        for batch in (2, 5)
        for backend in ("densecoll", "gloo")
    ]
    for ours, theirs in zip(rows[::2], rows[1::2], strict=True):
        assert ours["wrong"] == 0 and ours["loss"] == pytest.approx(theirs["loss"])
        assert ours["size"] == 4 * ours["parameters"] == pytest.approx(256 << 10, rel=0.1)
        assert ours["steps_per_second"] == pytest.approx(1e6 / ours["time_us"])
        speedup = ours["steps_per_second"] / theirs["steps_per_second"]
        assert theirs["time_over_densecoll"] == pytest.approx(speedup)
    assert rows[0]["loss"] == pytest.approx(rows[4]["loss"]), "DDP and FSDP2 train one model"


def takes_part(rank, size, path, *flags):
    tensors = ["-b", "96K", "-e", "96K", "--layout", "mixed", "--channels", "3"]
    measures(rank, size, path, *flags, *tensors)


@pytest.mark.pools("mpich")
def test_operations_that_are_timed_on_request(peers, tmp_path):
    path, targets = tmp_path / "results.json", ["broadcast", *[*COLLECTIVES][5:]]
    flags = ["-d", "half", "-o", "avg", "-r", "all", "--compare", "gloo,mpi4py", "--no-direct"]
    peers.run(takes_part, path, *targets, *flags)
    rows = json.loads(path.read_text())["results"]
    assert [(row["collective"], row["root"]) for row in rows[::3]] == [
        (name, root)
        for name in targets
        for root in ([None] if name in ("all_to_all", "sendrecv") else range(peers.size))
    ]
    assert all(row["wrong"] == 0 for row in rows)
    for row in rows[-3:]:
        assert row["busbw_gbps"] == pytest.approx(row["algbw_gbps"] * (1 - 1 / peers.size))


def times_the_direct_functions(rank, size, path):
    names = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
    with contextlib.ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(collectives, n, wraps=getattr(collectives, n)))
            for n in names
        ]
        table = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        takes_part(rank, size, path, *names, "broadcast", "-o", "sum,max", "-c", "3")
    assert table.getvalue().count("# The direct rows time collectives.all_reduce") == (rank == 0)
    for spy in spies:
        cases = 2 if "op" in spy.call_args.kwargs else 1
        assert spy.call_count == cases * (3 + 2), "three are checked, and two are timed"
        assert all(call.kwargs["out"] is not None for call in spy.call_args_list)
    assert spies[0].call_args.kwargs["out"] is spies[0].call_args.args[0]
    with mock.patch.object(collectives, "all_gather"):
        return collective.run(plan_of(path.with_name("wrong"), "all_gather", "-e4K"), CPU, {})


@pytest.mark.pools("shm")
def test_the_direct_functions_are_timed_and_checked(peers, tmp_path):
    path = tmp_path / "results.json"
    assert peers.run(times_the_direct_functions, path) == [1] * peers.size
    rows = json.loads(path.read_text())["results"]
    direct = {row["collective"] for row in rows if row["backend"] == "direct"}
    assert direct == {"all_reduce", "all_gather", "reduce_scatter", "all_to_all"}
    assert all(row["wrong"] == 0 for row in rows)


def compares_native(rank, size, path, *flags):
    plan = plan_of(path, *flags, "-b", "96K", "-e", "96K", "--compare", "native", "--no-direct")
    return collective.run(plan, torch.device("cpu"), {})


@pytest.mark.pools("mpich")
def test_only_sums_get_a_native_row(peers, tmp_path):
    path, targets = tmp_path / "results.json", ["all_gather", "reduce_scatter", "reduce"]
    assert not any(peers.run(compares_native, path, *targets, "-d", "bf16,int32", "-o", "avg,max"))
    rows = json.loads(path.read_text())["results"]
    natives = [row for row in rows if row["backend"] == "native"]
    assert [(row["collective"], row["type"], row["redop"]) for row in natives] == [
        (name, "bfloat16", "avg") for name in targets[1:]
    ]
    assert all(row["wrong"] == 0 for row in rows)


def has_a_wrong_native_sum(rank, size, path):
    honest = contenders.CONTENDERS["native"]

    def faulty(case, output, input, group):
        assert "DENSECOLL_REDUCE=native" in collectives.info(group).cpu.reason
        run = honest.bind(case, output, input, group)
        return lambda: (run(), output.view(-1)[0].zero_())

    with (
        mock.patch.dict(contenders.CONTENDERS, native=replace(honest, bind=faulty)),
        mock.patch.dict(os.environ, DENSECOLL_CPU="auto"),
    ):
        return compares_native(rank, size, path, "all_reduce")


@pytest.mark.pools("mpich")
def test_a_wrong_native_sum_fails_the_run(peers, tmp_path):
    path = tmp_path / "results.json"
    assert peers.run(has_a_wrong_native_sum, path) == [1] * peers.size
    assert [row["wrong"] for row in json.loads(path.read_text())["results"]] == [0, peers.size]


def is_refused_native(rank, size, path):
    with pytest.raises(ValueError, match=r"MPI's own sums, but .* over shm \(DENSECOLL_CPU=shm"):
        compares_native(rank, size, path)
    for flags in (["all_gather"], ["-o", "max"]):
        with pytest.raises(ValueError, match=r"native has nothing to time: .* -o sum or avg"):
            compares_native(rank, size, path, *flags)


@pytest.mark.pools("shm")
def test_native_is_refused_where_it_would_not_be_mpi(peers, tmp_path):
    peers.run(is_refused_native, tmp_path / "results.json")


def test_starts_ranks_under_mpirun_for_native_and_names_both_transports(any_mpi, tmp_path):
    flags = ["all_reduce", "-N", "2", "-e", "4K", "-d", "half", "--compare", "native,mpi4py"]
    env = {"PATH": f"{any_mpi.mpirun.parent}:{os.environ['PATH']}"}
    output = launch.run(command(*flags, *QUICK, "--json", "r.json"), env, cwd=tmp_path).check()
    assert "# densecoll runs over shm, and native over mpi." in output
    document = json.loads((tmp_path / "r.json").read_text())
    assert (document["version"], document["setup"]["native_transport"]) == (1, "mpi")
    backends = [row["backend"] for row in document["results"]]
    assert backends == ["densecoll", "direct", "native", "mpi4py"]
    plot.draw(document["results"], document["setup"], tmp_path / "p.svg")
    assert "2 ranks over shm (native over mpi)" in (tmp_path / "p.svg").read_text()


def test_all_means_every_collective(tmp_path):
    usual = ["all_gather", "reduce_scatter", "all_reduce", "broadcast", "barrier"]
    path = tmp_path / "r.json"
    assert plan_of(path).targets == usual
    others = ["reduce", "all_to_all", "sendrecv", "gather", "scatter"]
    assert plan_of(path, "all").targets == usual + others
    assert plan_of(path, "all", "--dim=1").targets == ["all_gather", "reduce_scatter", "all_to_all"]


def test_compare_all_means_the_other_libraries(tmp_path):
    assert plan_of(tmp_path / "r.json", "--compare", "all").peers == ["gloo", "mpi4py"]


@pytest.mark.models(usually="shm-2")
def test_along_a_dimension(peers, tmp_path):
    peers.run(takes_part, tmp_path / "results.json", "--dim=1,-1,0")
    rows = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [(row["collective"], row["dim"], row["backend"], row["wrong"]) for row in rows] == [
        (name, dim, *contender)
        for name in ("all_gather", "reduce_scatter", "all_to_all")
        for dim in (1, -1, 0)
        for contender in [("densecoll", 0), ("functional", None)]
    ]


def trains_with_wrong_gradients(rank, size, path):
    plan = plan_of(path, "ddp", "-e", "64K", "--batch", "2")
    honest = torch.nn.parallel.DistributedDataParallel

    def keeps_its_own(state, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    def faulty(model, process_group, **options):
        parallel = honest(model, process_group=process_group, **options)
        if process_group is dist.group.WORLD:
            parallel.register_comm_hook(None, keeps_its_own)
        return parallel

    with mock.patch("torch.nn.parallel.DistributedDataParallel", faulty):
        return training.run(plan, torch.device("cpu"), {})


@pytest.mark.pools("shm")
@pytest.mark.models(usually="shm-2", size=2)
def test_a_loss_that_is_not_gloos_fails_the_run(ranks, tmp_path):
    assert ranks.run(trains_with_wrong_gradients, tmp_path / "results.json") == [1, 1]
    ours, _ = json.loads((tmp_path / "results.json").read_text())["results"]
    assert ours["wrong"] == 2


def trains_in_bfloat16(rank, size, path):
    from collectives import ddp, fsdp

    plan = plan_of(path, "ddp_bf16", "fsdp2_bf16", "-e", "128K", "--layers", "2", "--batch", "2")
    buckets, honest = [], ddp.bf16_hook

    def counted(group, bucket):
        buckets.append(bucket.index())
        return honest(group, bucket)

    with (
        mock.patch.object(ddp, "bf16_hook", counted),
        mock.patch.object(fsdp, "enable", wraps=fsdp.enable) as enable,
    ):
        assert training.run(plan, CPU, {}) == 0
    assert buckets.count(0) == 3 + 2, "one model has the hook, in its checked and timed steps"
    enable.assert_called_once()
    (model,) = enable.call_args.args
    assert len(model) == 2 and {each.dtype for each in model.parameters()} == {torch.float32}
    assert model(torch.ones(1, 48)).dtype == torch.bfloat16


@pytest.mark.pools("shm")
@pytest.mark.models(usually="shm-2", size=2)
def test_training_with_bfloat16_on_the_wire(ranks, tmp_path):
    ranks.run(trains_in_bfloat16, tmp_path / "results.json")
    rows = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [(row["backend"], row["hook"], row["wrong"]) for row in rows] == [
        ("densecoll", "ddp.bf16_hook", 0),
        ("densecoll", "none", 0),
        ("gloo", "none", None),
        ("gloo", "bf16_compress_hook", None),
        ("densecoll", "fsdp.enable", 0),
        ("densecoll", "none", 0),
        ("gloo", "none", None),
    ]
    enabled, stock, gloo = rows[4:]
    assert enabled["loss_difference"] == stock["loss_difference"] == 0
    assert gloo["time_over_densecoll"] == pytest.approx(gloo["time_us"] / enabled["time_us"])


def test_pack(capsys):
    assert main(["bench", "pack", "-e", "1M", "--channels", "3", *QUICK, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    assert len(rows) == 14 and all(row["wrong"] == 0 for row in rows)


def test_wrong_results_are_counted_and_fail_the_run(monkeypatch, capsys):
    monkeypatch.setattr(_C, "pack", lambda *arguments: None)
    assert main(["bench", "pack", "-e", "4K", "--layout", "transposed", *QUICK]) == 1
    lines = capsys.readouterr().out.splitlines()
    pack, unpack = (line.split()[-1] for line in lines if line[0] != "#")
    assert (pack, unpack) == ("1024", "0")


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["-b", "big"], "'big' is not a size"),
        (["-b", "2M", "-e", "1M"], "-b is larger than -e"),
        (["-f", "0"], "of at least 1"),
        (["-d", "float24"], "'float24' is not one of int8"),
        (["allgater"], "'allgater' is not one of all_gather"),
        (["pack", "--compare", "gloo"], "not for pack"),
        (["--plot", "picture.doc"], "--plot takes a file that ends in .png"),
        (["pack", "-N", "2"], "not for pack"),
        (["--compare", "nccl"], "'nccl' is not one of gloo"),
        (["-N", "0"], "of at least 1"),
        (["ddp", "all_reduce"], "'all_reduce' is not one of ddp, fsdp2"),
        (["ddp", "--compare", "mpi4py"], "not one of gloo, all, which --compare takes"),
        (["ddp", "--compare", "native"], "not one of gloo, all, which --compare takes"),
        (["fsdp2", "--plot"], "--plot is not for fsdp2"),
        (["pack", "--layout", "mixed"], "mixed is not for pack"),
        (["redistribute", "--dim=1,-3"], "two or more dimensions"),
        (["fsdp2", "-d", "int32"], "-d must name floating types"),
        (["--dim", "4"], "the tensors have 4 dimensions"),
        (
            ["all_reduce", "--dim", "1"],
            "'all_reduce' is not one of all_gather, reduce_scatter, all_to_all, all. Leave --dim",
        ),
        (["ddp", "--dim", "-1"], "--dim is not for ddp"),
        (["--dim", "1", "--compare", "gloo"], "--compare is not for all_gather with --dim"),
        (["ddp", "--batch", "0"], "of at least 1"),
        (["all_reduce", "--batch", "4"], "--batch is not for all_reduce"),
        (["fsdp2_bf16", "-d", "bf16"], "keep their parameters in float32"),
    ],
)
def test_bad_flags(capsys, flags, text):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags])
    assert text in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ([], "densecoll bench -N 2"),
        (["pack", "--json", "/no/such/folder/out.json"], "cannot write"),
        (["pack", "--device", "cuda"], "--device cuda needs a GPU"),
    ],
)
def test_what_this_host_cannot_run_gets_one_line(capsys, flags, text):
    with mock.patch("torch.cuda.is_available", return_value=False):
        assert main(["bench", *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert text in line


def test_starts_its_own_ranks_and_draws(tmp_path):
    flags = [
        "-N",
        "3",
        "-e",
        "16K",
        "--compare",
        "gloo",
        "--layout",
        "contiguous,mixed",
        "--list",
        *QUICK,
    ]
    output = launch.run(command(*flags, "--plot", "p.svg"), cwd=tmp_path).check()
    assert "transport shm, ranks 3" in output
    picture = (tmp_path / "p.svg").read_text()
    for words in ["densecoll mixed", "gloo contiguous", "bus bandwidth", "extra memory", "16 KiB"]:
        assert words in picture


def test_failure_of_its_own_ranks_is_reported():
    ended = launch.run(command("-N", "1"), {"DENSECOLL_ISA": "neon" if X86 else "avx2"})
    assert ended.status == 1 and "this processor cannot run" in ended.output
    assert "Traceback" not in ended.output


@pytest.mark.device
def test_training_steps_on_a_gpu():
    flags = ["ddp", "fsdp2", "-N", "2", "--device", "cuda", "-e", "1M", "--batch", "4", *QUICK]
    output = launch.run(command(*flags), {"DENSECOLL_CUDA": "nccl"}).check()
    assert "Losses that differ from nccl's: 0" in output


ON_A_GPU = ["--device", "cuda", "-b", "64K", "-e", "64K", "--layout", "channels_last", *QUICK]


@pytest.mark.device
@pytest.mark.parametrize(
    "target", [["pack"], ["-N", "2", "--compare", "nccl", "--list"]], ids=["pack", "collectives"]
)
def test_on_a_gpu(target):
    ended = launch.run(command(*target, *ON_A_GPU), {"DENSECOLL_CUDA": "nccl"})
    assert torch.cuda.get_device_name(0) in ended.check()
