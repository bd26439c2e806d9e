"""What the checks find, and how it is printed."""

import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

from collectives._bootstrap import _siblings

_INDENT = 15
_LINGER_SECONDS = 1.5


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    problem: bool = False
    ranks: str = ""  # Those that found it, in words, unless all did.

    def __str__(self) -> str:
        labels = ["PROBLEM"] * self.problem + [self.ranks] * bool(self.ranks)
        text = f"{' on '.join(labels)}: {self.text}" if labels else self.text
        return self.topic.ljust(_INDENT) + text.replace("\n", "\n" + " " * _INDENT)


def problem(topic: str, what: object, remedy: str = "") -> Finding:
    """`what` may be one of densecoll's errors, most of which name their own remedy."""
    text = str(what).strip().removeprefix("densecoll: ")
    return Finding(topic, f"{text}\n{remedy}".strip(), problem=True)


def has_problem(findings: Iterable[Finding]) -> bool:
    return any(found.problem for found in findings)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


class Report:
    """Rank 0 prints each finding at once, since the next step may be one that MPI aborts."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.findings: list[Finding] = []

    def add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.findings.append(finding)
            if self.rank == 0:
                _say(str(finding))

    def conclude(self) -> int:
        """Returns the exit status."""
        # One of rank 0's own comes again, with its ranks, if some ranks do not have it.
        count = len({(found.topic, found.text) for found in self.findings if found.problem})
        if self.rank == 0:
            _say(f"\n{counted(count, 'problem') if count else 'No problems'} found.")
        return int(count > 0)

    def give_up(self) -> NoReturn:
        """Ends the job from any thread, when its ranks cannot talk. Each tells its own problems."""
        for found in self.findings:
            if found.problem and self.rank > 0:
                _say(str(Finding(found.topic, found.text, True, f"rank {self.rank}")))
        self.conclude()
        # Launchers end the job when one rank fails, and the others may not have printed yet.
        time.sleep(_LINGER_SECONDS)
        _siblings.end_job()


def _say(text: str) -> None:
    sys.stdout.write(text + "\n")  # In one piece, or a launcher may mix it with another rank's.
    sys.stdout.flush()
