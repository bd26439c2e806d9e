"""The benchmark's command line, and the plan that it makes. dialects.py adds more spellings."""

# ruff: noqa: RUF009 (_flag() returns a field)

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from collectives._harness import launch
from collectives._harness.flags import Parser, Usage, at_least, names, numbers
from collectives._harness.operations import COLLECTIVES, OPS
from collectives._harness.tensors import LAYOUTS
from collectives._settings import parse_size
from collectives.bench import dialects

DTYPES = ["int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
STDOUT = Path("-")
_PICTURE = Path("densecoll-bench.png")
_PEERS = {"cpu": ["gloo", "mpi4py"], "cuda": ["nccl"]}
_PEERS_BY_NAME = {"cpu": ["native", "deepspeed", "oneccl"], "cuda": ["native"]}  # Not in `all`.
_MOST_SIZES = 10_000
_DESCRIPTION = """Times collectives, as in `densecoll bench -N 2 all_reduce -d half` or under mpirun
or torchrun; with `densecoll bench -N 2 ddp fsdp2` training steps beside gloo or NCCL, where the
size and type are those of the model's parameters; or with `densecoll bench pack` the kernels alone.
Lists are comma-separated, or `all`. The usual command lines of nccl-tests and of the OSU
micro-benchmarks work too, as in `all_reduce_perf -b 8 -e 128M -f 2 -g 2` and
`osu_allreduce -m 4:4096 -i 1000`."""


@dataclass(frozen=True)
class Family:
    """Targets that can share a run, and so a table."""

    module: str  # The module of this package whose run(plan, device, setup) times them.
    targets: list[str]
    takes: str  # Of the plan's fields that are not for every family.
    first_size: int = 4 << 10


_COLLECTIVES = Family("collective", [*COLLECTIVES], "ranks layouts lists compare plot")
_WITH_DIM = Family(
    "dimension", ["all_gather", "reduce_scatter", "all_to_all"], "ranks layouts dims"
)
_TRAINING = ["ddp", "fsdp2", "ddp_bf16", "fsdp2_bf16"]
_FAMILIES = [
    _COLLECTIVES,
    Family("dimension", ["redistribute"], "ranks layouts dims"),
    Family("training", _TRAINING, "ranks compare batches layers", 64 << 20),
    Family("spatial", ["resnet50"], "ranks images"),
    Family("kernels", ["pack"], "layouts", 64 << 20),
]
_TARGETS = "; or ".join(", ".join(family.targets) for family in _FAMILIES)
_COUNT, _WHOLE, _SIZE, _COUNTS = at_least(1), at_least(0), at_least(0, parse_size), numbers(1)


def _flag(spellings: str, type: Any, help: str, default: str | None = None, **more: Any) -> Any:
    more |= {"type": type, "default": default} if type else {}
    help += f" (default: {default})" if default else ""
    return field(metadata={"spellings": spellings.split(), "keywords": {"help": help, **more}})


def _root(text: str) -> int:
    """-1 is each rank in turn."""
    if not re.fullmatch(r"(fixed:)?\d+|-1|all", text.lower()):
        raise Usage(f"{text!r} is not fixed:RANK, a rank or all")
    return -1 if text.lower() == "all" else int(text.rpartition(":")[2])


def _dtypes(text: str) -> list[torch.dtype]:
    return [getattr(torch, name) for name in names(DTYPES)(text)]


def _seconds(text: str) -> timedelta | None:
    return timedelta(seconds=_WHOLE(text)) or None


def _file(usual: Path) -> dict[str, Any]:
    return {"nargs": "?", "const": usual, "metavar": "FILE"}


@dataclass(init=False)
class Plan:
    """Every flag, declared once. read() fills in the defaults that depend on other flags."""

    module: str
    sizes: list[int]
    peers: list[str]
    notes: list[str] = field(compare=False)  # What the output says of the plan. A run adds some.
    targets: list[str] = _flag("", str, f"{_TARGETS} (default: the first five)", nargs="*")
    ranks: int | None = _flag("-N --ranks", _COUNT, "start this many ranks on this host")
    gpus: int | None = _flag("-g --ngpus", _COUNT, "as -N, on GPUs if there are any; 1 in a job")
    threads: int | None = _flag("-t --nthreads", _COUNT, "multiplies -g")
    first: int | None = _flag(
        "-b --minbytes", _SIZE, "first size (default: 4K; 64M for training and pack)"
    )
    last: int | None = _flag("-e --maxbytes", _SIZE, "last size (default: 64M)")
    factor: int | None = _flag("-f --stepfactor", _COUNT, "factor between sizes (default: 4)")
    step: int | None = _flag(
        "-i --stepbytes",
        _SIZE,
        "bytes between sizes, in place of a factor. -i is OSU's --iters unless the line has -b, -e "
        "or a name such as all_reduce_perf",
    )
    message_sizes: tuple[int, int, int] | None = _flag(
        "-m --message-size",
        dialects.message_sizes,
        "sizes as OSU counts them: each rank's part in all_gather, all_to_all, gather and scatter",
        metavar="[MIN:]MAX[:FACTOR]",
    )
    iterations: int = _flag("-n --iters", _COUNT, "timed calls", "20")
    warmups: int = _flag("-w -x --warmup_iters", _WHOLE, "untimed calls", "2")
    dtypes: list[torch.dtype] = _flag("-d --datatype", _dtypes, ", ".join(DTYPES), "float32")
    ops: list[str] = _flag("-o --op", names(OPS), ", ".join(OPS), "sum")
    root: int | None = _flag("-r -k --root --root-rank", _root, "a rank, or all (default: 0)")
    check: int = _flag("-c --check", _WHOLE, "calls whose results are checked", "1")
    average: int = _flag(
        "-a --average",
        int,
        "the time of rank 0, the mean, fastest or slowest",
        "3",
        choices=range(4),
    )
    blocking: int = _flag(
        "-z --blocking", int, "2 waits for each call; 1 and 3 add a barrier", "0", choices=range(4)
    )
    timeout: timedelta | None = _flag("-T --timeout", _seconds, "of each call, in seconds")
    in_place: bool = _flag("-l --in-place", None, "as all_reduce always is", action="store_true")
    layouts: list[str] = _flag(
        "--layout",
        names([*LAYOUTS, "mixed"]),
        f"{', '.join(LAYOUTS)}, or mixed: channels_last on even ranks only (default: contiguous; "
        "all for pack)",
    )
    channels: list[int] | None = _flag("--channels", _COUNTS, "C of NxCxHxW (default: up to 64)")
    batches: list[int] | None = _flag(
        "--batch", _COUNTS, "samples per rank in a step (default: 8,64; 8 for *_bf16)"
    )
    layers: int | None = _flag("--layers", _COUNT, "blocks in the trained model (default: 8)")
    images: list[int] | None = _flag(
        "--image", _COUNTS, "resnet50's rows, and columns (default: 1024)"
    )
    dims: list[int] | None = _flag(
        "--dim",
        numbers(-4),
        "time collectives.all_gather and the like along these dimensions, beside torch's "
        "functional collectives, as in --dim=1,-1; for redistribute, Shard to Shard between each "
        "two of them (default: 1,2)",
    )
    lists: bool = _flag("--list", None, "pass all_gather and the like a list", action="store_true")
    device: str = _flag("--device", str.lower, "of the tensors (default: cpu)", choices=_PEERS)
    direct: bool | None = _flag(
        "--direct",
        None,
        "also time collectives.all_reduce(x, out=x) and the like (default: yes, but not for a name "
        "such as all_reduce_perf or osu_allreduce)",
        action=argparse.BooleanOptionalAction,
    )
    compare: str | None = _flag(
        "--compare",
        str.lower,
        "also time gloo or mpi4py, or with --device cuda, nccl; and these, which `all` leaves out: "
        "deepspeed, oneccl, and native, the sums with DENSECOLL_REDUCE=native",
    )
    json: Path | None = _flag(
        "-J --json --output_file",
        Path,
        "write JSON; with no FILE, print only that",
        **_file(STDOUT),
    )
    plot: Path | None = _flag(
        "--plot", Path, f"draw bandwidth and memory (with no FILE: {_PICTURE})", **_file(_PICTURE)
    )


_FLAGS = {each.name: each.metadata for each in fields(Plan) if each.metadata}


def _family(plan: Plan) -> Family:
    """Finds the family of the first target, and holds the targets and the flags to it."""
    words = ",".join(plan.targets).lower()
    first = words.partition(",")[0].replace("-", "_")
    family = next((each for each in _FAMILIES if first in each.targets), _COLLECTIVES)
    context = f". A run takes {_TARGETS}"
    if family is _COLLECTIVES and plan.dims:
        family, context = _WITH_DIM, ". Leave --dim out to time anything else"
    plan.targets = names(family.targets, context)(words) if words else family.targets[:5]
    for name in (name for each in _FAMILIES for name in each.takes.split()):
        if getattr(plan, name) and name not in family.takes.split():
            along = " with --dim" if family is _WITH_DIM else ""
            raise Usage(f"{_FLAGS[name]['spellings'][-1]} is not for {plan.targets[0]}{along}")
    return family


def _ranks(plan: Plan) -> int | None:
    """How many to start. nccl-tests drives several GPUs from a process, but torch only one."""
    each, place = (plan.gpus or 1) * (plan.threads or 1), launch.place()
    asked = (plan.ranks or 1) * each if plan.ranks or plan.gpus or plan.threads else None
    # A launcher's only task may start ranks of its own.
    launched = place.size if place and (place.size > 1 or (asked or 1) == 1) else None
    if launched and each > 1:
        raise Usage(
            f"-g and -t ask for {each} ranks in each process, but torch.distributed has one. "
            f"Have the launcher start {each} times as many processes, and pass -g 1"
        )
    if launched and plan.ranks not in (None, launched):
        raise Usage(f"-N asks for {plan.ranks} ranks, but a launcher started {launched}")
    if (size := launched or asked) and (plan.root or 0) >= size:
        raise Usage(f"the root is {plan.root}, but the ranks are 0 to {size - 1}")
    return None if launched else asked


def _sizes(plan: Plan, least: int, most: int, factor: int) -> list[int]:
    """The last three hold where no flag says otherwise."""
    first, last, step = plan.first, plan.last, plan.step
    if plan.message_sizes:
        if (first, last, step, plan.factor) != (None,) * 4:
            raise Usage("give the sizes with -m, or with -b, -e and a step, but not both")
        first, last, factor = plan.message_sizes
    last = max(first or 0, most) if last is None else last
    first = min(last, least) if first is None else first
    if first > last or last == 0:
        raise Usage("-b is larger than -e" if last else "the last size must be at least 1 byte")
    if (factor := plan.factor or (factor if step is None else 1)) > 1:
        if step is not None:
            plan.notes.append("The factor -f overrides that step. The number of timed calls is -n.")
        sizes = [max(first, 1)]
        while sizes[-1] * factor <= last:
            sizes.append(sizes[-1] * factor)
        return sizes
    step = 1 << 20 if step is None else step
    if step == 0 or (last - first) // step >= _MOST_SIZES:
        raise Usage(
            f"steps of {step} bytes from {first} to {last} make over {_MOST_SIZES} sizes. Give a "
            "larger step with -i, or a factor with -f. The number of timed calls is -n"
        )
    return list(range(first, last + 1, step))


def _peers(plan: Plan, family: Family) -> list[str]:
    text = (plan.compare or "").strip()
    valid = _PEERS[plan.device] + _PEERS_BY_NAME[plan.device] * (text != "all")
    if family is not _COLLECTIVES and "compare" in family.takes:  # These always have one peer.
        valid, text = valid[:1], text or "all"
    context = f", which --compare takes for these targets with --device {plan.device}"
    return names(valid, context)(text) if text else []


def _complete(plan: Plan, suite: str | None) -> None:
    family = _family(plan)
    if not plan.device and (plan.gpus or plan.threads):
        plan.device = "cuda" if torch.cuda.device_count() else "cpu"
        plan.notes += ["torch finds no GPU, so the tensors are on the CPU."] * (
            plan.device == "cpu"
        )
    usual = (32 << 20, 32 << 20, 1) if suite == dialects.PERF else (family.first_size, 64 << 20, 4)
    plan.module, plan.device, plan.sizes = family.module, plan.device or "cpu", _sizes(plan, *usual)
    plan.ranks, plan.peers, plan.direct = (
        _ranks(plan),
        _peers(plan, family),
        plan.direct is not False,
    )
    if plan.module == "kernels":
        plan.layouts = [layout for layout in plan.layouts or LAYOUTS if layout != "mixed"]
        if not plan.layouts:
            raise Usage("--layout mixed is not for pack")
    plan.layouts = plan.layouts or ["contiguous"]


def _check(plan: Plan) -> None:
    if plan.in_place and not all(target.endswith("reduce") for target in plan.targets):
        raise Usage("-l is not supported here: only all_reduce and reduce are timed in place")
    if plan.dims and max(plan.dims) > 3:
        raise Usage(f"the tensors have 4 dimensions, and no {max(plan.dims)}")
    if plan.targets == ["redistribute"] and len({dim % 4 for dim in plan.dims or []}) == 1:
        raise Usage("redistribute needs two or more dimensions, as in --dim=1,2")
    trains = plan.module in ("training", "spatial")
    if trains and not all(dtype.is_floating_point for dtype in plan.dtypes):
        raise Usage("-d must name floating types for training")
    if plan.dtypes != [torch.float32] and any("bf16" in target for target in plan.targets):
        raise Usage("ddp_bf16 and fsdp2_bf16 keep their parameters in float32. Leave -d out")
    if plan.plot and plan.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise Usage(f"--plot takes a file that ends in .png, .svg or .pdf, not {plan.plot}")
    if plan.plot and plan.targets == ["barrier"]:
        raise Usage("--plot needs a collective that moves data")


def read(given: Sequence[str]) -> Plan:
    """Exits with a usage error for flags that do not go together."""
    plan = Plan()
    parser = Parser("densecoll bench", "densecoll bench [targets ...] [flags]", _DESCRIPTION)
    for name, flag in _FLAGS.items():
        parser.add_argument(*flag["spellings"], dest=name, **flag["keywords"])
    try:
        words, suite, plan.notes = dialects.translate(given)
        parser.parse_intermixed_args(words, plan)
        _complete(plan, suite)
        _check(plan)
    except Usage as error:
        parser.error(str(error))
    return plan
