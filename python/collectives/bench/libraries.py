"""The contenders that have only some of the cases, and that few environments have installed."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Protocol

from collectives.bench import deepspeed_shm, oneccl
from collectives.bench.arguments import Plan
from collectives.bench.contenders import Call
from collectives.bench.measure import Run
from collectives.bench.operands import Case
from collectives.bench.sweep import Refused, from_all


class Library(Protocol):
    """The texts of `lack` and of errors continue a sentence that begins with `--compare NAME`."""

    def lack(self) -> str | None:
        """What this host must install first. It needs no ranks, and loads nothing."""

    def omission(self, case: Case) -> str | None:
        """Why this rank cannot run the case with the library, or None if it can."""

    def start(self) -> str:
        """Connects the ranks, which all call it, and returns the version. May raise Refused."""

    def bind(self, call: Call) -> Run: ...


LIBRARIES: dict[str, Library] = {"deepspeed": deepspeed_shm, "oneccl": oneccl}


def lack(plan: Plan) -> str | None:
    for name in plan.peers:
        if name in LIBRARIES and (text := LIBRARIES[name].lack()):
            return f"--compare {name} {text}"
    return None


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The libraries log to stdout as they start, which would spoil the JSON."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def start(
    plan: Plan, cases: Sequence[Case]
) -> tuple[dict[str, set[Case]], dict[str, str], list[str]]:
    """Starts the plan's libraries. Returns the cases and the version of each, and notes."""
    covered, versions, notes = {}, {}, []
    for name in filter(LIBRARIES.__contains__, plan.peers):
        # Ranks may have different processors, and one rank's omission holds for all.
        by_rank = from_all([LIBRARIES[name].omission(case) for case in cases])
        omissions = [next(filter(None, texts), None) for texts in zip(*by_rank, strict=True)]
        causes = list(dict.fromkeys(filter(None, omissions)))
        covered[name] = {case for case, text in zip(cases, omissions, strict=True) if not text}
        try:
            if not covered[name]:
                raise Refused(f"has nothing to time: {'; '.join(causes)}")
            with _stdout_to_stderr():
                versions[name] = LIBRARIES[name].start()
        except Refused as refusal:
            raise Refused(f"densecoll: --compare {name} {refusal}.") from None
        notes += [f"Some cases have no {name} row: {cause}." for cause in causes]
    return covered, versions, notes
