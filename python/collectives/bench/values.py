"""Converts the text of a flag's value, for argparse."""

import argparse
from collections.abc import Callable, Collection

_ALIASES = {"half": "float16", "float": "float32", "double": "float64", "product": "prod"}
_ALIASES |= {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_ALIASES |= {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}
_ALIASES |= {"bcast": "broadcast", "send_recv": "sendrecv"}
_ALIASES |= dict.fromkeys(["reducescatter", "reduce_scatter_block"], "reduce_scatter")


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


def dims(text: str) -> list[int]:
    given = [at_least(-4)(word) for word in text.split(",")]
    if max(given) > 3:
        raise argparse.ArgumentTypeError(f"the tensors have 4 dimensions, and no {max(given)}")
    return given


def root(text: str) -> int:
    """A rank, or -1 for each rank in turn, as in nccl-tests."""
    return -1 if text.lower() in ("all", "-1") else at_least(0)(text)
