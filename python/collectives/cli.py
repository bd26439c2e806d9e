"""The `densecoll` command."""

import argparse
import sys
from collections.abc import Sequence

from torch.distributed import DistError

import _densecoll_replace
from collectives.bench import arguments, model
from collectives.doctor import command as doctor


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="densecoll", description="Tools for the densecoll backend of torch.distributed."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    bench = arguments.add_parser(commands)
    modelling = model.add_parser(commands)
    doctor.add_parser(commands)
    parsed = parser.parse_args(argv)
    if parsed.command == "doctor":
        return doctor.run(parsed.timeout)
    _densecoll_replace.turn_off()  # The benchmark compares with torch's own gloo and NCCL.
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
