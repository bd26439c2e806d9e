"""Starts one job, watches it, and words its outcome."""

import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from soak import memory, rank
from soak.board import Board
from soak.flight import TIMEOUT_S
from soak.plan import KINDS, Plan
from support import launch


class Failure(Exception):
    pass


@dataclass(frozen=True)
class Job:
    transport: str
    size: int
    seed: int
    count: int

    @property
    def name(self):
        return f"{self.transport}-{self.size}"

    @property
    def plan_seed(self):
        """So that no two jobs of a run repeat each other."""
        return f"{self.seed} {self.transport}"

    def run(self, main=rank.main, patience_s=2 * TIMEOUT_S):
        """Each rank's report. The job is ended if no rank moves on for `patience_s`."""
        launcher = launch.installed().get(self.transport) or launch.Plain(self.transport)
        env = {**launcher.env, **memory.ENVIRONMENT}
        if self.transport == "cluster":
            env |= {"DENSECOLL_CPU": "auto", "TEST_HOSTS": "abbac"}
        with tempfile.TemporaryDirectory() as folder:
            board = Board.create(folder, self.size)
            command = [*launcher.command(self.size), *launch.forked_python()]
            command += launch.job(main, self.plan_seed, self.count, folder)
            with launch.Job(command, env) as job:
                if problem := self._watch(job.process, board, patience_s):
                    raise self.failure(f"{problem}\n{job.output}\n{self.whereabouts(board)}")
            return [json.loads(Path(folder, f"{r}.json").read_text()) for r in range(self.size)]

    def judge(self, reports):
        """The job's line, unless memory grew."""
        growths = [memory.growths(report["samples"]) for report in reports]
        leaks = [
            f"rank {r}: {growth}, over the limit of {growth.limit:,.0f}; "
            f"after each round it was {reports[r]['samples'][growth.measure]}"
            for r, own in enumerate(growths)
            for growth in own
            if growth.amount > growth.limit
        ]
        if leaks:
            raise self.failure("\n".join(["memory grew", *leaks]))
        worst = [max(each, key=lambda growth: growth.amount) for each in zip(*growths, strict=True)]
        counts = reports[0]["kinds"]
        kinds = ", ".join(f"{counts.get(kind, 0)} {kind}" for kind in [*KINDS, "faults"])
        return (
            f"{self.name}: {self.count} operations in {reports[0]['seconds']:.1f} s, up to "
            f"{max(report['deepest'] for report in reports)} in flight\n  {kinds}\n  "
            f"growth: {', '.join(map(str, worst)) or 'too few operations to tell'}"
        )

    def whereabouts(self, board):
        """The operations of the ranks that failed, or of all if none says that it did."""
        plan, everyone = Plan(self.plan_seed, self.size), range(self.size)
        ranks_at = {}
        for r in [r for r in everyone if board.failed(r)] or everyone:
            ranks_at.setdefault(board.busy_with(r), []).append(r)
        return "\n".join(
            f"ranks {ranks} were last at operation {index}: {plan.case(index)}"
            for index, ranks in sorted(ranks_at.items())
        )

    def failure(self, problem):
        replay = f"--seed {self.seed} --jobs {self.name} --operations {self.count}"
        return Failure(
            f"{self.name} FAILED with seed {self.seed}: {problem}\n"
            f'Replay it with: make soak SOAK_ARGS="{replay}"'
        )

    def _watch(self, process, board, patience_s):
        everyone, seen, deadline = range(self.size), None, None
        while True:
            status = process.poll()
            if any(map(board.failed, everyone)):
                return "a rank raised"
            if status is not None:
                return status and f"the job ended with status {status}"
            if (places := [*map(board.busy_with, everyone)]) != seen:
                starting = not any(places)
                seen, deadline = places, time.monotonic() + patience_s + TIMEOUT_S * starting
            if time.monotonic() > deadline:
                return f"no rank has moved on for {patience_s} s"
            time.sleep(0.1)
