"""The doctor with no launcher. What may crash or hang runs in jobs of its own.

One process tries MPI, and two ranks run the self-test. On a GPU machine, two more then test the MPI
transport for CUDA tensors, under mpirun.
"""

import functools
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from collectives import _settings
from collectives._harness import launch
from collectives._transports import _libmpi
from collectives.doctor import dev_shm, gpu_test, gpus, mpi, ranks, settings, together
from collectives.doctor.report import Finding, Report, has_problem, problem

Checks = Callable[[timedelta], Iterator[Finding]]
_SIZE = 2
_LAST_LINES = 8
_REMEDIES = {
    "MPI": "If this MPI starts only under its launcher, run `mpirun -n 2 densecoll doctor`. "
    "Otherwise mend what it names, set DENSECOLL_LIBMPI to another libmpi.so, or raise --timeout.",
    "ranks": "If the CUDA self-test had begun, its next part is at fault. Otherwise try another "
    "DENSECOLL_CPU and DENSECOLL_ISA=portable, or raise --timeout.",
    "CUDA mpi": gpu_test.REMEDIES["mpi"],
}


def run(report: Report, values: dict[str, Any], timeout: timedelta) -> int:
    report.add(tried_mpi := _in_a_job("MPI", try_mpi, timeout, os.environ, size=1))
    text = f"{_SIZE} started on this host"
    if forcing := settings.asking_for_mpi(values):
        text += f", without {' and '.join(forcing)}, since only a launcher's ranks can use MPI"
    report.add([Finding("ranks", text)])
    env = {name: value for name, value in os.environ.items() if name not in forcing}
    report.add(_in_a_job("ranks", _take_part, timeout, env))
    if gpus.can_test():
        report.add(_test_mpi_on_gpus(tried_mpi, values, timeout))
    return report.conclude()


def _test_mpi_on_gpus(
    tried_mpi: list[Finding], values: dict[str, Any], timeout: timedelta
) -> list[Finding]:
    if has_problem(found for found in tried_mpi if found.topic in ("MPI", dev_shm.TOPIC)):
        return [Finding("CUDA mpi", "not tested, since MPI does not start")]
    if not (mpi.found_cuda_aware(tried_mpi) or values["cuda"] == "mpi"):
        return [Finding("CUDA mpi", "not tested, since no CUDA-aware MPI was found")]
    library = _libmpi.load(None, values["libmpi"])
    folders = [prefix / "bin" for prefix in Path(library.path).parents[1:3]]
    if not (command := launch.mpirun(folders, _SIZE, library.is_open_mpi)):
        return [Finding("CUDA mpi", "not tested, since this MPI has no mpirun. Use its launcher")]
    env = os.environ | {"DENSECOLL_LIBMPI": library.path, "DENSECOLL_CUDA": "mpi"}
    return _in_a_job("CUDA mpi", _take_part_over_mpi, timeout, env, command)


def _in_a_job(
    topic: str,
    checks: Checks,
    timeout: timedelta,
    env: Mapping[str, str],
    command: Sequence[str] = (),
    size: int = _SIZE,
) -> list[Finding]:
    """The first rank's findings. If the job fails, a problem with its last output follows them."""
    with tempfile.NamedTemporaryFile() as results, tempfile.TemporaryFile() as log:
        call = functools.partial(_record, checks, timeout, results.name)
        status, how = launch.run(
            call, size, command, env, log, together.limit(timeout).total_seconds()
        )
        findings = [Finding(*json.loads(line)) for line in results]
        log.seek(0)
        said = [line for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    failure = problem(topic, "\n> ".join([how, *said[-_LAST_LINES:]]), _REMEDIES[topic])
    return findings + [failure] * bool(status)


def _record(checks: Checks, timeout: timedelta, file: str) -> None:
    warnings.filterwarnings("ignore", "densecoll: ")  # The report says the same.
    with open(file if launch.rank() == 0 else os.devnull, "a") as results:
        for finding in checks(timeout):
            print(json.dumps(astuple(finding)), file=results, flush=True)


def try_mpi(timeout: timedelta) -> Iterator[Finding]:
    values = _settings.resolve()
    yield mpi.library(values)
    yield mpi.mpirun(values["libmpi"])
    if _libmpi.already_loaded():
        yield (room := dev_shm.alone(_SIZE))
        if not room.problem:
            yield from mpi.running(values, timeout)


def _take_part(timeout: timedelta) -> Iterator[Finding]:
    members = ranks.meet(timeout)
    return together.findings(members, _settings.resolve(), timeout, launched=False)


def _take_part_over_mpi(timeout: timedelta) -> Iterator[Finding]:
    members = ranks.meet(timeout)
    yield from (failures := ranks.make_default_group(members, timeout))
    if not failures:
        yield from gpu_test.of_transport(members, "mpi", launch.claim_gpu(), timeout)
        dist.destroy_process_group()
