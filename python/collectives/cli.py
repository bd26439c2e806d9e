"""The `densecoll` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from torch.distributed import DistError

from collectives import __version__
from collectives._bootstrap import _replace
from collectives.bench import arguments, job, model
from collectives.doctor import command as doctor


class _Parser(argparse.ArgumentParser):
    """Every rank of a job reads the same command line, so only the first answers it."""

    def print_help(self, file: Any = None) -> None:
        if job.is_first():
            super().print_help(file)

    def error(self, message: str) -> NoReturn:
        if not job.is_first():
            self.exit(0)  # On a failure, the launcher could kill the first rank before it prints.
        self.exit(2, f"{self.prog}: error: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="densecoll", description="Tools for the densecoll backend of torch.distributed."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    bench = arguments.add_parser(commands)
    modelling = model.add_parser(commands)
    doctor.add_parser(commands)
    parsed, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.error(
            f"unrecognized arguments: {' '.join(unknown)}. `densecoll {parsed.command} --help` "
            "lists the flags"
        )
    if parsed.command == "doctor":
        return doctor.run(parsed.timeout)
    _replace.turn_off()  # The benchmark compares with torch's own gloo and NCCL.
    try:
        if parsed.command == "model":
            return model.run(parsed, modelling)
        plan = arguments.plan_from(parsed, bench)
        # Imported late, so that --help works even if the extension needs rebuilding.
        from collectives.bench import kernels, ranks

        if plan.targets == ["pack"]:
            return kernels.run(plan)
        return ranks.run(plan, sys.argv[1:] if argv is None else argv)
    except (ImportError, OSError, ValueError, DistError) as error:
        print(error, file=sys.stderr)
        return 1
