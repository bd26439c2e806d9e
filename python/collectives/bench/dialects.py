"""Rewrites a command line of nccl-tests or of the OSU micro-benchmarks in the benchmark's flags.

The benchmark's letters are those of nccl-tests, and also OSU's where the two do not clash.
"""

import re
from collections.abc import Sequence
from pathlib import PurePath

from collectives._harness.flags import Usage
from collectives._settings import parse_size

# The kinds of command line: by the program that it names, and otherwise by having -b or -e.
PERF, _OSU, _LIKE_PERF, _LIKE_OSU, _ANY = "_perf", "osu_", "like _perf", "like osu_", "any"
# A flag's spellings, a pattern of its value, the lines where this holds, and what it stands for.
# The first that fits counts. A pattern that matches no characters leaves the next word alone.
_MEANINGS = [
    ("-i", r"[\d:]+$", _LIKE_OSU, "--iters={}"),
    ("-i", ".+", _ANY, "--stepbytes={}"),
    ("--iterations", ".+", _ANY, "--iters={}"),
    ("--warmup", ".+", _ANY, "--warmup_iters={}"),
    ("-d --accelerator", "cuda|managed|openacc|rocm|sycl", _ANY, "--device={}"),
    ("-T --type", "all$", _ANY, "--datatype=int8,int32,float32"),
    ("-T --type", "(?i)mpi_.+", _ANY, "--datatype={}"),
    ("-m", r"\d+$", _LIKE_PERF, "--agg_iters={}"),
    ("-x", ".+", PERF, "--cta_policy={}"),
    ("-a", ".+", _OSU, "--array-size"),
    ("-z", "", _OSU, "--tail-lat"),
    ("-z", r"(?!\d+$)", _ANY, "--tail-lat"),
    # These change nothing: the table always has what they ask for, or they set up the library.
    ("-f --full -c --validation", r"log.*|(?!\d)", _ANY, ""),
    ("-u", ".+", _OSU, ""),
    ("-M --memory --mem-limit --validation-warmup -p --parallel_init", r"\d*", _ANY, ""),
]
# The flags that cannot be honoured, the value that turns them off, and the cause.
_REFUSED = [
    ("--agg_iters", "1", "calls are not grouped. OSU's range of sizes is written -m MIN:MAX"),
    ("--run_cycles", "1", "the sizes are run once. Repeat the command instead"),
    ("-G --cudagraph --graph", "0", "no CUDA graph is captured, and only --plot draws"),
    ("-u --unalign", "0", "tensors are aligned. --layout narrowed times a view that is not"),
    ("-I --per_iter_timing -K --per_iter_skip --tail-lat", "0", "calls are timed in rounds"),
    ("-y --stream_null", "0", "calls are made on torch's current stream"),
    ("-C --report_cputime", "0", "calls on a GPU are timed with events only"),
    ("-S --report_timestamps", "0", "rows have no time stamps"),
    ("-R --local_register -U --tuning --cta_policy", "0", "it is a setting of NCCL's own"),
    ("-V --device_cta_count -H --host_rma_implementation", None, "it is a setting of NCCL's own"),
    ("-D --device_implementation --ddt", "0", "--layout times strided tensors with stock calls"),
    ("--array-size", None, "nothing is computed beside the calls"),
    ("--session", None, "densecoll does not use MPI's sessions"),
    ("-P --papi", None, "the benchmark reads no hardware counters"),
]
_READINGS_OF_I = {
    "--iters={}": "-i {} is the number of timed calls, as in OSU.",
    "--stepbytes={}": "-i {} is the step between sizes in bytes, as in nccl-tests.",
}


def message_sizes(text: str) -> tuple[int, int, int]:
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
    raise Usage(f"{text!r} is not [MIN:]MAX[:FACTOR], with MIN at most MAX and FACTOR at least 2")


def _without_programs(given: Sequence[str]) -> tuple[list[str], str | None]:
    """The words with a collective in place of each program, and the suite of those programs."""
    words, suites = [*given], set()
    for index, before in enumerate(["", *given][:-1]):
        name = PurePath(words[index]).name.lower()
        is_file = before in ("--json", "-J", "--output_file") or given[index].startswith("-")
        if re.fullmatch(r"osu_[\w,]+|[\w,]+_perf", name) and not is_file:
            if re.match(r"osu_(latency|(bi|m)?bw|multi_lat)", name):
                raise Usage(
                    f"{name} has no counterpart here. sendrecv times messages around a ring"
                )
            suites |= {suite for suite in (PERF, _OSU) if suite in name}
            words[index] = name.replace(PERF, "").replace(_OSU, "")
    if len(suites) > 1:
        raise Usage("name programs of nccl-tests or of OSU, not both: they read flags differently")
    return words, next(iter(suites), None)


def _meaning(flag: str, value: str, kinds: set[str | None]) -> tuple[str, bool] | None:
    """What the tables make of a flag, if they have it, and whether it takes the value."""
    for spellings, pattern, kind, meaning in _MEANINGS:
        if flag in spellings.split() and kind in kinds and (match := re.match(pattern, value)):
            return _meaning(meaning.removesuffix("={}"), value, set()) or (meaning, bool(match[0]))
    for spellings, off, cause in _REFUSED:
        if flag in spellings.split():
            if value != off:
                raise Usage(f"{flag} is not supported: {cause}")
            return "", True
    return None


def translate(given: Sequence[str]) -> tuple[list[str], str | None, list[str]]:
    """Returns the new words, the suite whose programs were named, and notes on the reading."""
    rest, suite = _without_programs(given)
    sized = any(re.match("-[be]|--m(in|ax)b", word) for word in rest)
    kinds = {_ANY, suite, _LIKE_PERF if suite == PERF or (sized and not suite) else _LIKE_OSU}
    # A program's defaults come first, since the last use of a flag counts.
    words, notes = ["--average=1", "--no-direct"] if suite else [], []
    if suite == PERF:
        words += ["--ngpus=1"]
    if suite == _OSU:
        dtype = "int32" if re.search(r"osu_\w*reduce", " ".join(given).lower()) else "int8"
        words += ["--iters=100", "--warmup_iters=10", f"--datatype={dtype}"]
        words += [] if sized else ["--message-size=:"]
    while rest:
        word = rest.pop(0)
        flag, attached = word.partition("=")[::2] if word[:2] == "--" else (word[:2], word[2:])
        value = attached or next(iter(rest), "")
        if (found := _meaning(flag, value, kinds)) is None:
            words.append(word)
            continue
        meaning, takes_value = found
        words += [meaning.format(value)] if meaning else []
        notes += [_READINGS_OF_I[meaning].format(value)] if flag == "-i" else []
        if takes_value and not attached:
            del rest[0]
    return words, suite, notes
