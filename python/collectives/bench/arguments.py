"""The benchmark's command line. The short flags mean what they do in nccl-tests."""

import argparse
import itertools
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from collectives._settings import parse_size
from collectives.bench.tensors import LAYOUTS

COLLECTIVES = ["all_gather", "reduce_scatter", "all_reduce", "broadcast", "barrier"]
ON_REQUEST = ["reduce", "all_to_all", "sendrecv"]
ALONG_A_DIM = ["all_gather", "reduce_scatter", "all_to_all"]
TRAINING = ["ddp", "fsdp2"]
DTYPES = ["int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
OPS = ["sum", "prod", "min", "max", "avg"]
STDOUT = Path("-")
PICTURES = [".png", ".svg", ".pdf"]
PEERS = {"cpu": ["gloo", "mpi4py"], "cuda": ["nccl"]}
NATIVE = "native"  # The contender that is densecoll with DENSECOLL_REDUCE=native.
_ALIASES = {"half": "float16", "float": "float32", "double": "float64", "product": "prod"}
_ALIASES |= {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


@dataclass(frozen=True)
class Plan:
    targets: list[str]
    sizes: list[int]
    iterations: int
    warmups: int
    dtypes: list[torch.dtype]
    ops: list[str]
    check: bool
    layouts: list[str]
    channels: list[int]
    peers: list[str]
    lists: bool
    device: str
    json: Path | None
    plot: Path | None
    ranks: int | None  # How many to start, if no launcher has.
    batches: list[int]
    dims: list[int]

    @property
    def trains(self) -> bool:
        return self.targets[0] in TRAINING


def names(valid: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        words = [word.strip().lower().replace("-", "_") for word in text.split(",")]
        if words == ["all"]:
            return list(valid)
        given = [_ALIASES.get(word, word) for word in words]
        for name in given:
            if name not in valid:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(valid)}, all")
        return list(dict.fromkeys(given))

    return parse


def at_least(least: int, convert: Callable[[str], int] = int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if (value := convert(text)) >= least:
                return value
        except ValueError:
            pass
        kind = "a whole number" if convert is int else "a size such as 4K or 64M,"
        raise argparse.ArgumentTypeError(f"{text!r} is not {kind} of at least {least}")

    return parse


def counts(text: str) -> list[int]:
    return [at_least(1)(word) for word in text.split(",")]


def _dims(text: str) -> list[int]:
    dims = [at_least(-4)(word) for word in text.split(",")]
    if max(dims) > 3:
        raise argparse.ArgumentTypeError(f"the tensors have 4 dimensions, and no {max(dims)}")
    return dims


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "bench",
        help="time the collectives, training steps or the pack kernels",
        description="Times collectives, as in `densecoll bench -N 2 all_reduce -d half` or under "
        "mpirun or torchrun; with `densecoll bench -N 2 ddp fsdp2` training steps beside gloo or "
        "NCCL, where the size and type are those of the model's parameters; or with `densecoll "
        "bench pack` the kernels alone. Lists are comma-separated, or `all`.",
    )
    add, size = parser.add_argument, at_least(1, parse_size)
    add(
        "targets",
        nargs="*",
        help=f"{', '.join(COLLECTIVES)} (the default is these), {', '.join(ON_REQUEST)}; "
        f"or all, for every one of those; or {', '.join(TRAINING)}; or pack; or redistribute",
    )
    add("-N", "--ranks", type=at_least(1), help="start this many ranks on this host")
    add("-b", "--minbytes", type=size, help="first size (default: 4K; 64M for training and pack)")
    add("-e", "--maxbytes", type=size, help="last size (default: 64M)")
    add("-f", "--stepfactor", type=at_least(2), default=4, help="factor between sizes (default: 4)")
    add("-n", "--iters", type=at_least(1), default=20, help="timed calls (default: 20)")
    add("-w", "--warmup_iters", type=at_least(0), default=2, help="untimed calls (default: 2)")
    add("-d", "--datatype", type=names(DTYPES), default="float32", help=", ".join(DTYPES))
    add("-o", "--op", type=names(OPS), default="sum", help=", ".join(OPS))
    add("-c", "--check", type=at_least(0), default=1, help="0 skips counting wrong elements")
    add(
        "--layout",
        type=names([*LAYOUTS, "mixed"]),
        help=f"{', '.join(LAYOUTS)}, or mixed: channels_last on even ranks only "
        "(default: contiguous; all for pack)",
    )
    add(
        "--channels",
        type=counts,
        default=[64],
        help="C of the N x C x H x W tensors (default: 64)",
    )
    add("--batch", type=counts, help="samples per rank in a training step (default: 8,64)")
    add(
        "--dim",
        type=_dims,
        default=[],
        help="time collectives.all_gather and the like along these dimensions, beside torch's "
        "functional collectives, as in --dim=1,-1; for redistribute, Shard to Shard between each "
        "two of them (default: 1,2)",
    )
    add("--list", action="store_true", help="pass all_gather and reduce_scatter a list")
    add("--device", type=str.lower, choices=PEERS, default="cpu", help="of the tensors")
    add(
        "--compare",
        default="",
        help="also time gloo or mpi4py, or with --device cuda, nccl; and native, which `all` "
        "leaves out: the sums with DENSECOLL_REDUCE=native",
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
    valid = PEERS[args.device] + [NATIVE] * (args.compare.strip().lower() != "all")
    try:
        return names(valid)(args.compare)
    except argparse.ArgumentTypeError as error:
        parser.error(f"--compare with --device {args.device}: {error}")


def _check_training(args: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    compared = args.compare.lower()
    if args.layout or args.list or args.plot or "mpi4py" in compared or NATIVE in compared:
        parser.error(
            "--layout, --list, --plot, mpi4py and native are for collectives, not for training"
        )
    if not all("float" in name for name in args.datatype):
        parser.error("-d must name floating types for training")


def _check_redistribute(args: argparse.Namespace, parser: argparse.ArgumentParser) -> list[str]:
    if args.compare or args.list or args.plot:
        parser.error("redistribute does not go with --compare, --list or --plot")
    if len({dim % 4 for dim in args.dim}) == 1:
        parser.error("redistribute needs two or more dimensions, as in --dim=1,2")
    return ["redistribute"]


def plan_from(args: argparse.Namespace, parser: argparse.ArgumentParser) -> Plan:
    """Exits with a usage error for flags that do not go together."""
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
        parser.error(f"{error}; or {' and '.join(TRAINING)}, by themselves; or pack, by itself")
    peers = _peers(args, parser)
    if trains:
        _check_training(args, parser)
        peers = PEERS[args.device][:1]
    elif args.batch:
        parser.error(f"--batch is for {' and '.join(TRAINING)}")
    last = args.maxbytes or max(args.minbytes or 0, 64 << 20)
    sizes = [args.minbytes or min(last, 64 << 20 if packs or trains else 4 << 10)]
    if sizes[0] > last:
        parser.error("-b is larger than -e")
    while sizes[-1] * args.stepfactor <= last:
        sizes.append(sizes[-1] * args.stepfactor)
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
    for path in (args.json, args.plot):
        if path not in (None, STDOUT) and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            parser.error(f"cannot write {path}")
    if args.plot and args.plot.suffix.lower() not in PICTURES:
        parser.error(f"--plot takes a file that ends in {', '.join(PICTURES)}, not {args.plot}")
    if args.plot and targets == ["barrier"]:
        parser.error("--plot needs a collective that moves data")
    return Plan(
        targets=targets,
        sizes=sizes,
        iterations=args.iters,
        warmups=args.warmup_iters,
        dtypes=dtypes,
        ops=args.op,
        check=args.check > 0,
        layouts=[layout for layout in layouts if not packs or layout != "mixed"],
        channels=args.channels,
        peers=peers,
        lists=args.list,
        device=args.device,
        json=args.json,
        plot=args.plot,
        ranks=args.ranks,
        batches=args.batch or [8, 64],
        dims=args.dim,
    )
