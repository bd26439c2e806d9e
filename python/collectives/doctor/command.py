"""The command line, and the checks that every process makes by itself."""

import math
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from collectives._bootstrap import _launchers, _rendezvous
from collectives._harness import flags, launch
from collectives.doctor import gpus, install, settings
from collectives.doctor.report import Finding, Report, counted


def main(words: Sequence[str]) -> int:
    parser = flags.Parser(
        prog="densecoll doctor",
        description="Checks torch and the build, CUDA, MPI, shared memory and the settings, and "
        "runs a self-test, on a GPU machine also of the CUDA kernels and of each CUDA transport. "
        "Alone, it starts two ranks on this host. Under mpirun, srun or torchrun "
        "it checks that job's ranks. It exits with 1 if it finds a problem.",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default="20",
        metavar="SECONDS",
        help="how long to wait for MPI or for another rank (default: %(default)s)",
    )
    timeout = parser.parse_args(words).timeout
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "densecoll: ")  # The report says the same.
        with settings.without_mistakes() as (values, about_settings):
            return _examine(values, about_settings, timeout)


def _seconds(text: str) -> timedelta:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0.1 <= seconds <= 86400:
        raise flags.Usage(f"{text!r} is not a number from 0.1 to 86400")
    return timedelta(seconds=seconds)


def _launcher(place: launch.Place | None) -> str:
    if place:
        return f"{place.launcher}, with {counted(place.size, 'rank')}"
    if _rendezvous._is_alone({}) and not _launchers.sign():
        return "none"
    return (
        "none, but some of a launcher's variables are set, such as RANK or MASTER_ADDR, so a "
        "program started here would not form a group of one"
    )


def _examine(values: dict[str, Any], about_settings: list[Finding], timeout: timedelta) -> int:
    place = launch.place()
    report = Report(place.rank if place else 0)
    broken = install.extension_problem()
    report.add(install.findings(broken, values["isa"]))
    report.add(gpus.findings(values["cuda"], built=broken is None))
    report.add([*about_settings, Finding("launcher", _launcher(place))])
    if broken:
        report.add([Finding("not checked", "MPI, shared memory and the self-test need the build")])
        if place:
            report.give_up()
        return report.conclude()
    from collectives.doctor import alone, launched

    if place:
        return launched.run(report, values, timeout)
    return alone.run(report, values, timeout)
