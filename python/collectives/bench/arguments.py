"""The benchmark's command line, and the plan that it makes. dialects.py adds more spellings."""

import argparse
import itertools
import os
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from collectives._settings import parse_size
from collectives.bench import dialects, job
from collectives.bench.tensors import LAYOUTS
from collectives.bench.values import at_least, counts, dims, names, root

COLLECTIVES = ["all_gather", "reduce_scatter", "all_reduce", "broadcast", "barrier"]
ON_REQUEST = ["reduce", "all_to_all", "sendrecv", "gather", "scatter"]
ALONG_A_DIM = ["all_gather", "reduce_scatter", "all_to_all"]
TRAINING = ["ddp", "fsdp2", "ddp_bf16", "fsdp2_bf16"]
DTYPES = ["int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
OPS = ["sum", "prod", "min", "max", "avg"]
STDOUT = Path("-")
PICTURES = [".png", ".svg", ".pdf"]
PEERS = {"cpu": ["gloo", "mpi4py"], "cuda": ["nccl"]}
LIBRARIES = {"cpu": ["deepspeed", "oneccl"], "cuda": []}  # Peers that `all` leaves out.
NATIVE = "native"  # The contender that is densecoll with DENSECOLL_REDUCE=native.
DIRECT = "direct"  # The contender that is collectives.all_reduce and the like, with out=.
AVERAGES = ["first", "mean", "fastest", "slowest"]  # In the order of nccl-tests' -a.
_MOST_SIZES = 10_000


@dataclass(frozen=True)
class Plan:
    targets: list[str]
    sizes: list[int]
    iterations: int
    warmups: int
    dtypes: list[torch.dtype]
    ops: list[str]
    check: int  # How many calls are checked.
    layouts: list[str]
    channels: list[int | None]  # None leaves the number to the size.
    peers: list[str]
    lists: bool
    device: str
    json: Path | None
    plot: Path | None
    ranks: int | None  # How many to start, if no launcher has.
    batches: list[int]
    dims: list[int]
    layers: int
    root: int | None  # -1 is each rank in turn. None, if it was not given, is rank 0.
    average: str  # Which rank's time is reported.
    blocking: int  # As nccl-tests' -z.
    direct: bool
    sizes_of_parts: bool  # Whether sizes count one rank's part, as OSU's do.
    timeout: timedelta | None
    notes: list[str] = field(compare=False)  # How the command line was read.

    @property
    def trains(self) -> bool:
        return self.targets[0] in TRAINING


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "bench",
        help="time the collectives, training steps or the pack kernels",
        description="Times collectives, as in `densecoll bench -N 2 all_reduce -d half` or under "
        "mpirun or torchrun; with `densecoll bench -N 2 ddp fsdp2` training steps beside gloo or "
        "NCCL, where the size and type are those of the model's parameters; or with `densecoll "
        "bench pack` the kernels alone. Lists are comma-separated, or `all`. The usual command "
        "lines of nccl-tests and of the OSU micro-benchmarks work too, as in `all_reduce_perf -b 8 "
        "-e 128M -f 2 -g 2` and `osu_allreduce -m 4:4096 -i 1000`.",
        usage="densecoll bench [targets ...] [flags]",
    )
    add, size = parser.add_argument, at_least(0, parse_size)
    add(
        "targets",
        nargs="*",
        help=f"{', '.join(COLLECTIVES)} (the default is these), {', '.join(ON_REQUEST)}; "
        f"or all, for every one of those; or {', '.join(TRAINING)}; or pack; or redistribute",
    )
    add("-N", "--ranks", type=at_least(1), help="start this many ranks on this host")
    add("-b", "--minbytes", type=size, help="first size (default: 4K; 64M for training and pack)")
    add("-e", "--maxbytes", type=size, help="last size (default: 64M)")
    add("--stepfactor", type=at_least(1), help="factor between sizes (default: 4)")
    add("--stepbytes", type=size, help="bytes between sizes, in place of a factor")
    add("-n", "--iters", type=at_least(1), help="timed calls (default: 20)")
    add("-w", "--warmup_iters", type=at_least(0), help="untimed calls (default: 2)")
    add("--datatype", type=names(DTYPES), help=f"{', '.join(DTYPES)} (default: float32)")
    add("-o", "--op", type=names(OPS), default="sum", help=", ".join(OPS))
    add("-r", "--root", type=root, help="a rank, or all (default: 0)")
    add("--check", type=at_least(0), default=1, help="calls whose results are checked (default: 1)")
    add(
        "--average",
        type=int,
        choices=range(len(AVERAGES)),
        help="report the time of rank 0, the mean, the fastest or the slowest rank (default: 3)",
    )
    add(
        "--blocking",
        type=int,
        choices=range(4),
        default=0,
        help="2 waits for the GPU after each call; 1 and 3 then time a barrier too (default: 0)",
    )
    add("--timeout", type=at_least(0), metavar="SECONDS", help="of each call")
    add(
        "--layout",
        type=names([*LAYOUTS, "mixed"]),
        help=f"{', '.join(LAYOUTS)}, or mixed: channels_last on even ranks only "
        "(default: contiguous; all for pack)",
    )
    add(
        "--channels",
        type=counts,
        help="C of the N x C x H x W tensors (default: up to 64, so that the size is exact)",
    )
    add("--batch", type=counts, help="samples per rank in a step (default: 8,64; 8 for *_bf16)")
    add("--layers", type=at_least(1), help="blocks in the model that is trained (default: 8)")
    add(
        "--dim",
        type=dims,
        default=[],
        help="time collectives.all_gather and the like along these dimensions, beside torch's "
        "functional collectives, as in --dim=1,-1; for redistribute, Shard to Shard between each "
        "two of them (default: 1,2)",
    )
    add("--list", action="store_true", help="pass all_gather and reduce_scatter a list")
    add("--device", type=str.lower, choices=PEERS, help="of the tensors (default: cpu)")
    add(
        "--direct",
        action=argparse.BooleanOptionalAction,
        help="also time collectives.all_reduce(x, out=x) and the like (default: yes, but not for "
        "a name such as all_reduce_perf or osu_allreduce)",
    )
    add(
        "--compare",
        default="",
        help="also time gloo or mpi4py, or with --device cuda, nccl; and these, which `all` "
        "leaves out: deepspeed, oneccl, and native, the sums with DENSECOLL_REDUCE=native",
    )
    add(
        "--json",
        type=Path,
        nargs="?",
        const=STDOUT,
        metavar="FILE",
        help="also write the results as JSON; with no FILE, print that in place of the table",
    )
    add(
        "--plot",
        type=Path,
        nargs="?",
        const=Path("densecoll-bench.png"),
        metavar="FILE",
        help="draw bus bandwidth and extra memory against size (default: densecoll-bench.png)",
    )
    dialects.add_flags(parser)
    return parser


def is_native_sum(collective: str, dtype: torch.dtype, op: str | None) -> bool:
    """Whether DENSECOLL_REDUCE=native hands this case to MPI."""
    if "reduce" not in collective:
        return False
    if dtype.is_floating_point:
        return op in ("sum", "avg")
    return op == "sum" and dtype in (torch.int32, torch.int64)


def _peers(args: argparse.Namespace, parser: argparse.ArgumentParser) -> list[str]:
    if not args.compare:
        return []
    # `all` leaves native out, since that cannot run over the default transport for CUDA tensors.
    by_name = [*LIBRARIES[args.device], NATIVE]
    valid = PEERS[args.device] + by_name * (args.compare.strip().lower() != "all")
    try:
        return names(valid)(args.compare)
    except argparse.ArgumentTypeError as error:
        parser.error(f"--compare with --device {args.device}: {error}")


def _check_training(args: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    compared = args.compare.lower()
    others = ["mpi4py", *LIBRARIES["cpu"], NATIVE]
    if args.layout or args.list or args.plot or any(name in compared for name in others):
        parser.error(
            f"--layout, --list, --plot, {', '.join(others)} are for collectives, not for training"
        )
    if not all("float" in name for name in args.datatype):
        parser.error("-d must name floating types for training")
    if args.datatype != ["float32"] and any("bf16" in target for target in args.targets):
        parser.error("ddp_bf16 and fsdp2_bf16 keep their parameters in float32. Leave -d out")


def _sizes(args: argparse.Namespace, parser: argparse.ArgumentParser, usual: int) -> list[int]:
    """`usual` is the first size, unless one is given."""
    last = max(args.minbytes or 0, 64 << 20) if args.maxbytes is None else args.maxbytes
    first = min(last, usual) if args.minbytes is None else args.minbytes
    if first > last:
        parser.error("-b is larger than -e")
    if last == 0:
        parser.error("the last size must be at least 1 byte")
    factor = args.stepfactor or (4 if args.stepbytes is None else 1)
    if factor > 1:
        sizes = [max(first, 1)]
        while sizes[-1] * factor <= last:
            sizes.append(sizes[-1] * factor)
        return sizes
    step = 1 << 20 if args.stepbytes is None else args.stepbytes
    if step == 0 or (last - first) // step >= _MOST_SIZES:
        parser.error(
            f"steps of {step} bytes from {first} to {last} make over {_MOST_SIZES} sizes. Give a "
            "larger step with -i, or a factor with -f. The number of timed calls is -n"
        )
    return list(range(first, last + 1, step))


def unwritable(*paths: Path | None) -> str | None:
    """A message about the first of these files that cannot be written."""
    for path in paths:
        if path and path != STDOUT and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            return f"cannot write {path}"
    return None


def _check_ranks(args: argparse.Namespace, parser: argparse.ArgumentParser, launched: int) -> None:
    if launched and args.ranks not in (None, launched):
        parser.error(f"-N asks for {args.ranks} ranks, but a launcher started {launched}")
    ranks = launched or args.ranks
    if ranks and (args.root or 0) >= ranks:
        parser.error(f"the root is {args.root}, but the ranks are 0 to {ranks - 1}")


def _check_redistribute(args: argparse.Namespace, parser: argparse.ArgumentParser) -> list[str]:
    if args.compare or args.list or args.plot:
        parser.error("redistribute does not go with --compare, --list or --plot")
    if len({dim % 4 for dim in args.dim}) == 1:
        parser.error("redistribute needs two or more dimensions, as in --dim=1,2")
    return ["redistribute"]


def plan_from(args: argparse.Namespace, parser: argparse.ArgumentParser) -> Plan:
    """Exits with a usage error for flags that do not go together."""
    if (args.ranks or 1) > 1:
        job.leave_if_only_task()
    launched = job.size()
    notes = dialects.translate(args, parser, launched > 0)
    args.device, args.datatype = args.device or "cpu", args.datatype or ["float32"]
    _check_ranks(args, parser, launched)
    packs = args.targets == ["pack"]
    words = ",".join(args.targets or (ALONG_A_DIM if args.dim else COLLECTIVES))
    if args.dim and (packs or args.compare or args.list or args.plot):
        parser.error("--dim does not go with pack, --compare, --list or --plot")
    trains = all(word.strip() in TRAINING for word in words.lower().split(","))
    valid = ALONG_A_DIM if args.dim else TRAINING if trains else COLLECTIVES + ON_REQUEST
    if words.lower() == "redistribute":
        valid = _check_redistribute(args, parser)
    try:
        targets = args.targets if packs else names(valid)(words)
    except argparse.ArgumentTypeError as error:
        if args.dim:
            parser.error(f"with --dim, {error}. Leave --dim out to time anything else")
        parser.error(f"{error}; or {', '.join(TRAINING)}, by themselves; or pack, by itself")
    peers = _peers(args, parser)
    if trains:
        _check_training(args, parser)
        peers = PEERS[args.device][:1]
    elif args.batch or args.layers:
        parser.error(f"--batch and --layers are for {', '.join(TRAINING)}")
    sizes = _sizes(args, parser, 64 << 20 if packs or trains else 4 << 10)
    if args.stepbytes is not None and (args.stepfactor or 1) > 1:
        notes.append("The factor -f overrides that step. The number of timed calls is -n.")
    layouts = args.layout or (list(LAYOUTS) if packs else ["contiguous"])
    if packs and (args.compare or args.ranks or args.plot or layouts == ["mixed"]):
        parser.error("-N, --compare, --plot and --layout mixed are for collectives, not for pack")
    dtypes = [getattr(torch, name) for name in args.datatype]
    cases = itertools.product(targets, dtypes, args.op)
    if NATIVE in peers and not any(itertools.starmap(is_native_sum, cases)):
        parser.error(
            "--compare native needs all_reduce, reduce_scatter or reduce, with -o sum or avg on a "
            "floating type, or -o sum on int32 or int64"
        )
    # In a job only rank 0 writes, and ranks.py tells the others if it cannot.
    if (packs or not launched) and (problem := unwritable(args.json, args.plot)):
        parser.error(problem)
    if args.plot and args.plot.suffix.lower() not in PICTURES:
        parser.error(f"--plot takes a file that ends in {', '.join(PICTURES)}, not {args.plot}")
    if args.plot and targets == ["barrier"]:
        parser.error("--plot needs a collective that moves data")
    return Plan(
        targets=targets,
        sizes=sizes,
        iterations=args.iters or 20,
        warmups=2 if args.warmup_iters is None else args.warmup_iters,
        dtypes=dtypes,
        ops=args.op,
        check=args.check,
        layouts=[layout for layout in layouts if not packs or layout != "mixed"],
        channels=args.channels or [None],
        peers=peers,
        lists=args.list,
        device=args.device,
        json=args.json,
        plot=args.plot,
        ranks=args.ranks,
        batches=args.batch or ([8] if all("bf16" in name for name in targets) else [8, 64]),
        dims=args.dim,
        layers=args.layers or 8,
        root=args.root,
        average="slowest" if args.average is None else AVERAGES[args.average],
        blocking=args.blocking,
        direct=args.direct is not False,
        sizes_of_parts=args.message_size is not None,
        timeout=timedelta(seconds=args.timeout) if args.timeout else None,
        notes=notes,
    )
