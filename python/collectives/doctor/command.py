"""The command line, and the checks that every process makes by itself."""

import argparse
import math
import warnings
from datetime import timedelta
from typing import Any

from collectives.doctor import gpus, install, launch, settings
from collectives.doctor.report import Finding, Report


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check the installation, the launcher and the settings",
        description="Checks torch and the build, CUDA, MPI, shared memory and the settings, and "
        "runs a self-test. Alone, it starts two ranks on this host. Under mpirun, srun or torchrun "
        "it checks that job's ranks. It exits with 1 if it finds a problem.",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default="20",
        metavar="SECONDS",
        help="how long to wait for MPI or for another rank (default: %(default)s)",
    )


def _seconds(text: str) -> timedelta:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0.1 <= seconds <= 86400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0.1 to 86400")
    return timedelta(seconds=seconds)


def run(timeout: timedelta) -> int:
    place = launch.place()
    report = Report(place.rank if place else 0)
    with warnings.catch_warnings(), settings.without_mistakes() as (values, about_settings):
        warnings.filterwarnings("ignore", "densecoll: ")  # The report says the same.
        broken = install.extension_problem()
        report.add(install.findings(broken, values["isa"]))
        report.add(gpus.findings(values["cuda"], built=broken is None))
        report.add([*about_settings, launch.describe(place)])
        if broken:
            report.add([Finding("self-test", "not run, nor MPI tried, without the extension")])
            return launch.give_up(report) if place else report.conclude()
        from collectives.doctor import alone, launched

        return (launched if place else alone).run(report, values, timeout)
