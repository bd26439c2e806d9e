"""The `densecoll` command."""

import argparse
import sys
from collections.abc import Sequence

from collectives import __version__
from collectives._harness import flags, launch
from collectives.bench import model, ranks
from collectives.doctor import command as doctor

_COMMANDS = {"bench": ranks.main, "model": model.main, "doctor": doctor.main}


def main(argv: Sequence[str] | None = None) -> int:
    parser = flags.Parser(
        prog="densecoll", description="Tools for the densecoll backend of torch.distributed."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument(
        "command",
        choices=_COMMANDS,
        help="bench times the collectives, training steps or the pack kernels; model counts what "
        "collectives send on a cluster of any size; doctor checks the installation",
    )
    rest = parser.add_argument("flags", nargs=argparse.REMAINDER, help="see COMMAND --help")
    rest.required = False
    parsed = parser.parse_args(argv)
    try:
        return _COMMANDS[parsed.command](parsed.flags)
    except launch.ERRORS as error:
        print(error, file=sys.stderr)
        return 1
