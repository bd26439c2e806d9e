"""Reads the command lines of nccl-tests and of the OSU micro-benchmarks.

The two give some letters different meanings. `translate` decides what each such letter stands for,
and leaves the arguments as if only the benchmark's own flags had been used.
"""

import argparse
import re
from pathlib import PurePath

import torch

from collectives._settings import parse_size
from collectives.bench import values

_NCCL, _OSU = "nccl-tests", "OSU"
# For each letter, nccl-tests' long flag, OSU's, and the help if either can be honoured.
_SHARED = {
    "i": (
        "--stepbytes",
        "--iterations",
        "--stepbytes beside -b, -e or a name such as all_reduce_perf; otherwise --iters",
    ),
    "m": ("--agg_iters", "--message-size", "--message-size"),
    "x": ("--cta_policy", "--warmup", "--warmup_iters"),
    "f": ("--stepfactor", "--full", "--stepfactor; with no value, OSU's full listing, as always"),
    "c": ("--check", "--validation", "--check; with no value, 1"),
    "d": ("--datatype", "--accelerator", "--datatype; -d cuda is --device cuda"),
    "T": ("--timeout", "--type", "--timeout; or OSU's mpi_char, mpi_int, mpi_float or all"),
    "a": ("--average", "--array-size", "--average"),
    "z": ("--blocking", "--tail-lat", "--blocking"),
    "G": ("--cudagraph", "--graph", None),
    "u": ("--unalign", "--validation-warmup", None),
    "M": ("--memory", "--mem-limit", None),
    "D": ("--device_implementation", "--ddt", None),
    "I": ("--per_iter_timing", "--session", None),
}
_IN_WORDS = {
    "--stepbytes": "the step between sizes in bytes",
    "--iterations": "the number of timed calls",
    "--message-size": "the range of sizes",
    "--warmup": "the number of untimed calls",
}
# These change nothing here: the table always has what they ask for, or they set up the library.
_WITHOUT_EFFECT = ["--full", "--memory", "--mem-limit", "--validation-warmup", "-p --parallel_init"]
_NCCLS_OWN = "it is a setting of NCCL's own"
_NO_SINGLE_CALLS = "calls are timed in rounds, and not singly. The table has the rounds' spread"
# For each flag that cannot be honoured, the value that turns it off, and the cause.
_REFUSED = {
    "--agg_iters": ("1", "calls are not grouped. OSU's range of sizes is written -m MIN:MAX"),
    "--run_cycles": ("1", "the sizes are run once. Repeat the command instead"),
    "--cudagraph": ("0", "the benchmark captures no CUDA graph"),
    "--unalign": ("0", "tensors are aligned. --layout narrowed times a view that is not"),
    "--per_iter_timing": ("0", _NO_SINGLE_CALLS),
    "-K --per_iter_skip": ("0", _NO_SINGLE_CALLS),
    "-y --stream_null": ("0", "calls are made on torch's current stream"),
    "-C --report_cputime": ("0", "calls on a GPU are timed with events only"),
    "-S --report_timestamps": ("0", "rows have no time stamps"),
    "-R --local_register": ("0", _NCCLS_OWN),
    "--cta_policy": ("0", _NCCLS_OWN),
    "--device_implementation": ("0", _NCCLS_OWN),
    "-V --device_cta_count": (None, _NCCLS_OWN),
    "-H --host_rma_implementation": (None, _NCCLS_OWN),
    "-U --tuning": ("0", _NCCLS_OWN),
    "--tail-lat": (None, _NO_SINGLE_CALLS),
    "--graph": (None, f"{_NO_SINGLE_CALLS}, and --plot draws the bandwidth"),
    "--array-size": (None, "nothing is computed beside the calls"),
    "--ddt": (None, "MPI's derived datatypes are not used. --layout times strided tensors"),
    "--session": (None, "densecoll does not use MPI's sessions"),
    "-P --papi": (None, "the benchmark reads no hardware counters"),
}
_MPI_TYPES = {"mpi_char": "int8", "mpi_int": "int32", "mpi_float": "float32"}
_ACCELERATORS = ("cuda", "managed", "openacc", "rocm", "sycl")


def _message_sizes(text: str) -> tuple[int, int, int]:
    """OSU's [MIN:]MAX[:FACTOR], where a size may be a power such as 2^20."""

    def size(word: str) -> int:
        power = re.fullmatch(r"(\d+)\^(\d\d?)", word)
        return int(int(power[1]) ** int(power[2])) if power else parse_size(word)

    words = text.split(":") if ":" in text else ["", text]
    try:
        first, last, factor = words if len(words) > 2 else [*words, ""]
        least = size(first or "1")
        most, step = size(last) if last else max(least, 1 << 20), int(factor or 2)
        if least <= most and step > 1:
            return least, most, step
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is not [MIN:]MAX[:FACTOR], with MIN at most MAX and a FACTOR of at least 2"
    )


def _calls(text: str) -> str:
    if ":" in text:
        raise argparse.ArgumentTypeError(f"give one number of calls for all sizes, not {text!r}")
    return text


def add_flags(parser: argparse.ArgumentParser) -> None:
    title = "flags of nccl-tests and of the OSU micro-benchmarks"
    add, hidden = parser.add_argument_group(title).add_argument, argparse.SUPPRESS
    for letter, (_, _, meaning) in _SHARED.items():
        add(f"-{letter}", nargs="?", const="", metavar="VALUE", help=meaning or hidden)
    add(
        "--message-size",
        type=_message_sizes,
        metavar="[MIN:]MAX[:FACTOR]",
        help="sizes as OSU counts them: each rank's part in all_gather, all_to_all, gather and "
        "scatter (default: 1:1M:2)",
    )
    add(
        "-g",
        "--ngpus",
        type=values.at_least(1),
        help="with no launcher, start this many ranks, on GPUs if there are any; otherwise 1",
    )
    add("-t", "--nthreads", type=values.at_least(1), help="multiplies -g")
    add("-k", "--root-rank", metavar="fixed:RANK", help="--root")
    add("-l", "--in-place", action="store_true", help="as all_reduce and reduce always are")
    add("-J", "--output_file", metavar="FILE", help="--json")
    add("--iterations", type=_calls, help=hidden)
    add("--warmup", type=_calls, help=hidden)
    add("--type", type=values.names(_MPI_TYPES), help=hidden)
    add("--accelerator", choices=_ACCELERATORS, help=hidden)
    for spellings in ["--validation", *_WITHOUT_EFFECT, *_REFUSED]:
        add(*spellings.split(), nargs="?", const="", help=hidden)


def _suite_of(letter: str, value: str, named: str | None, implied: str) -> str:
    """Whose meaning a letter has: by its value, else by the program's name, else by the others."""
    if letter in "fc":
        return _OSU if not value or value.startswith("log") else _NCCL
    if letter == "d":
        return _OSU if value in _ACCELERATORS else _NCCL
    if not value or ":" in value or (letter in "TGDz" and not value.isdigit()):
        return _OSU
    if named:
        return named
    if letter in "im":
        return _NCCL if letter == "i" and not value.isdigit() else implied
    return _OSU if letter == "x" else _NCCL


def _parse_more(args: argparse.Namespace, parser: argparse.ArgumentParser, *words: str) -> None:
    targets = args.targets
    parser.parse_args(words, args)
    args.targets = targets


def _strip_program_names(args: argparse.Namespace, parser: argparse.ArgumentParser) -> str | None:
    """Leaves the collectives' names, and returns the suite whose programs were named."""
    for letter in "fc":  # OSU's take no value, but argparse has given them the next word.
        word = getattr(args, letter) or ""
        if re.match(r"(?!log)[a-z]", PurePath(word).name):
            args.targets = [*args.targets, word]
            setattr(args, letter, "")
    words = [PurePath(word).name.lower() for given in args.targets for word in given.split(",")]
    suites = {_OSU for word in words if word.startswith("osu_")}
    suites |= {_NCCL for word in words if word.endswith("_perf")}
    if len(suites) > 1:
        parser.error("name programs of nccl-tests or of OSU, not both: they read flags differently")
    if pairs := [word for word in words if re.match(r"osu_(latency|(bi|m)?bw|multi_lat)", word)]:
        parser.error(f"{pairs[0]} has no counterpart here. sendrecv times messages around a ring")
    args.targets = [word.removeprefix("osu_").removesuffix("_perf") for word in words]
    return suites.pop() if suites else None


def _expand_letters(
    args: argparse.Namespace, parser: argparse.ArgumentParser, named: str | None
) -> tuple[dict[str, str], list[str]]:
    """Parses each shared letter as its long flag. Returns how those were typed, and notes."""
    ranged = args.message_size or ":" in (args.m or "")
    sized = args.minbytes is not None or args.maxbytes is not None
    typed, notes = {}, []
    for letter, (of_nccl, of_osu, _) in _SHARED.items():
        if (value := getattr(args, letter)) is None:
            continue
        suite = _suite_of(letter, value, named, _NCCL if sized and not ranged else _OSU)
        flag = of_nccl if suite == _NCCL else of_osu
        typed[flag] = f"-{letter} {value}".strip()
        _parse_more(args, parser, f"{flag}={value}" if value else flag)
        if flag in _IN_WORDS:
            notes.append(f"{typed[flag]} is {_IN_WORDS[flag]}, as in {suite}.")
    return typed, notes


def _refuse(
    args: argparse.Namespace, parser: argparse.ArgumentParser, typed: dict[str, str]
) -> None:
    for spellings, (off, cause) in _REFUSED.items():
        flag = spellings.split()[-1]
        if getattr(args, flag[2:].replace("-", "_")) not in (None, off):
            given = f"{typed[flag]} ({flag})" if flag in typed else spellings.replace(" ", "/")
            parser.error(f"{given} is not supported: {cause}")
    if args.accelerator not in (None, "cuda"):
        parser.error(f"-d {args.accelerator} is not supported: the only accelerator is -d cuda")
    if args.root_rank is not None and not args.root_rank.startswith("fixed:"):
        parser.error(f"-k {args.root_rank} is not supported: use -k fixed:RANK, or -r all")
    sweep = (args.minbytes, args.maxbytes, args.stepbytes, args.stepfactor)
    if args.message_size and any(value is not None for value in sweep):
        parser.error("give the sizes with -m, or with -b, -e and a step, but not both")
    if args.in_place and not (args.targets and all(t.endswith("reduce") for t in args.targets)):
        parser.error("-l is not supported here: only all_reduce and reduce are timed in place")


def _place_ranks(
    args: argparse.Namespace, parser: argparse.ArgumentParser, named: str | None, launched: bool
) -> list[str]:
    """nccl-tests drives several GPUs from a process, where torch needs a process for each."""
    args.device = args.device or args.accelerator
    if not (args.ngpus or args.nthreads or named == _NCCL):
        return []
    each = (args.ngpus or 1) * (args.nthreads or 1)
    if launched and each > 1:
        parser.error(
            f"-g and -t ask for {each} ranks in each process, but torch.distributed has one. "
            f"Have the launcher start {each} times as many processes, and pass -g 1"
        )
    if not launched:
        args.ranks = (args.ranks or 1) * each
    if args.device is None and torch.cuda.device_count() == 0:
        return ["torch finds no GPU, so the tensors are on the CPU."]
    args.device = args.device or "cuda"
    return []


def _fill_in(args: argparse.Namespace, **defaults: object) -> None:
    for name, value in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, value)


def translate(
    args: argparse.Namespace, parser: argparse.ArgumentParser, launched: bool
) -> list[str]:
    """Rewrites `args`, and returns notes on how they were read. Exits if they cannot be met."""
    named = _strip_program_names(args, parser)
    typed, notes = _expand_letters(args, parser, named)
    _refuse(args, parser, typed)
    notes += _place_ranks(args, parser, named, launched)
    ours = {
        "--iters": args.iterations,
        "--warmup_iters": args.warmup,
        "--datatype": args.type and ",".join(_MPI_TYPES[name] for name in args.type),
        "--root": args.root_rank and args.root_rank.removeprefix("fixed:"),
        "--json": args.output_file,
    }
    _parse_more(args, parser, *(f"{flag}={v}" for flag, v in ours.items() if v is not None))
    if named:
        _fill_in(args, average=1, direct=False)
    if named == _NCCL and not args.message_size:
        _fill_in(args, maxbytes=max(args.minbytes or 0, 32 << 20), stepfactor=1)
        _fill_in(args, minbytes=min(args.maxbytes, 32 << 20))
    if named == _OSU:
        reduces = any("reduce" in target for target in args.targets)
        _fill_in(args, iters=100, warmup_iters=10, datatype=["int32" if reduces else "int8"])
        if args.minbytes is None and args.maxbytes is None:
            _fill_in(args, message_size=_message_sizes(":"))
    if args.message_size:
        _fill_in(
            args,
            **dict(zip(["minbytes", "maxbytes", "stepfactor"], args.message_size, strict=True)),
        )
    return notes
