"""Runs checks that may crash or hang in a process of their own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass
from datetime import timedelta
from typing import IO, Any

from collectives.doctor.report import Finding

Checks = Callable[..., Iterable[Finding]]
_LAST_LINES = 8


@dataclass(frozen=True)
class Outcome:
    findings: list[Finding]  # As far as it got.
    failure: str | None  # How it ended, if badly, and the last that it printed.


Waiting = Callable[[], Outcome]


@contextlib.contextmanager
def started(
    checks: Checks, *arguments: Any, env: Mapping[str, str], limit: timedelta
) -> Iterator[Waiting]:
    """Calls a module's function in a fresh Python, and gives a function that waits for it.

    The arguments must be literals. Leaving the block ends the process.
    """
    with tempfile.TemporaryFile() as results, tempfile.TemporaryFile() as log:
        # With this process's path, since `-c` would put the current folder first.
        program = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "
            f"import {__name__} as child, {checks.__module__} as module; "
            f"child.serve({results.fileno()}, module.{checks.__name__}, {arguments!r})"
        )
        deadline = time.monotonic() + limit.total_seconds()
        process = subprocess.Popen(
            [sys.executable, "-c", program],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[results.fileno()],
        )

        def wait() -> Outcome:
            try:
                failure = _in_words(process.wait(max(deadline - time.monotonic(), 0)))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                failure = f"did not end within {limit.total_seconds():g} s."
            findings = [Finding(*json.loads(line)) for line in _lines(results)]
            last_words = [f"> {line}" for line in _lines(log)[-_LAST_LINES:]]
            return Outcome(findings, failure and "\n".join([failure, *last_words]))

        try:
            yield wait
        finally:
            process.kill()
            process.wait()


def serve(descriptor: int, checks: Checks, arguments: tuple[Any, ...]) -> None:
    """The child's side."""
    warnings.filterwarnings("ignore", "densecoll: ")
    try:
        for finding in checks(*arguments):
            os.write(descriptor, f"{json.dumps(astuple(finding))}\n".encode())
    except (OSError, RuntimeError) as error:
        sys.exit(str(error))


def _in_words(status: int) -> str | None:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})."
    return f"exited with status {status}." if status else None


def _lines(file: IO[bytes]) -> list[str]:
    file.seek(0)
    return [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
