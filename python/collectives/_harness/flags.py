"""The commands' parser, and the types of their flags."""

import argparse
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from collectives._harness import launch

Usage = argparse.ArgumentTypeError

_ALIASES = {"half": "float16", "float": "float32", "double": "float64", "product": "prod"}
_ALIASES |= {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_ALIASES |= {"mpi_char": "int8", "mpi_int": "int32", "mpi_float": "float32"}
_ALIASES |= {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}
_ALIASES |= {"bcast": "broadcast", "send_recv": "sendrecv"}
_ALIASES |= dict.fromkeys(["reducescatter", "reduce_scatter_block"], "reduce_scatter")


class Parser(argparse.ArgumentParser):
    """Every rank of a job reads the same command line, so only the first answers it."""

    def print_help(self, file: Any = None) -> None:
        if launch.rank() == 0:
            super().print_help(file)

    def error(self, message: str) -> NoReturn:
        if launch.rank() > 0:
            self.exit(0)  # On a failure, the launcher could kill the first rank before it prints.
        self.exit(2, f"{self.prog}: error: {message}\n")


def names(valid: Collection[str], context: str = "") -> Callable[[str], list[str]]:
    """A comma-separated list, or `all`. An error ends with the `context`."""

    def parse(text: str) -> list[str]:
        words = [word.strip().lower().replace("-", "_") for word in text.split(",")]
        if words == ["all"]:
            return list(valid)
        given = [_ALIASES.get(word, word) for word in words]
        for name in given:
            if name not in valid:
                raise Usage(f"{name!r} is not one of {', '.join(valid)}, all{context}")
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
        raise Usage(f"{text!r} is not {kind} of at least {least}")

    return parse


def numbers(least: int) -> Callable[[str], list[int]]:
    return lambda text: [at_least(least)(word) for word in text.split(",")]
