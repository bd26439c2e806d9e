"""A short `make soak`, and that its checks can fail."""

import ctypes
import functools
import itertools
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch.distributed as dist

from soak import forms, memory, rank
from soak.__main__ import main
from soak.board import Board
from soak.flight import Flight
from soak.job import Failure, Job
from soak.member import Member
from soak.plan import KINDS, ROUND, Plan
from support import tensors

FORMS = {form for kind in KINDS.values() for form in kind}
PAIR = Job("shm", size=2, seed=5, count=200)


@pytest.mark.pools("host")
def test_short_run(peers, tmp_path):
    Board.create(tmp_path, peers.size)
    peers.run(rank.soak, peers.name, ROUND + 50, tmp_path)  # Another seed on each transport.


def test_command_on_five_ranks(capsys):
    assert main(["--jobs", "shm-5", "--operations", "100"]) == 0, capsys.readouterr().out
    assert "shm-5: 100 operations" in capsys.readouterr().out


def test_plan_has_every_form_and_fault():
    plan = Plan(0, 3)
    cases = [*map(plan.case, range(4000))]
    assert {case.form for case in cases} == FORMS
    assert len({case.fault for case in cases} - {None}) == 7
    assert cases[777] == Plan(0, 3).case(777) != Plan(1, 3).case(777)


def flips_are_caught(own, size, folder):
    """In each form, one bit of each tensor in turn: of inputs and outputs, and beside them."""
    plan, board, left = Plan(0, size), Board(folder), FORMS - {"sparse", *KINDS["barrier"]}
    cases = (case for case in map(plan.case, itertools.count()) if case.group.options is None)
    while left:
        if (case := next(cases)).form not in left or case.fault or not all(case.rows[0]):
            continue
        left.remove(case.form)
        if own not in case.callers:
            continue
        member, views = Member(case, dist.group.WORLD, board), []

        def guarded(*arguments, views=views, original=tensors.guarded):
            views.append(original(*arguments))
            return views[-1]

        with mock.patch.object(tensors, "guarded", guarded):
            Flight(member, "wait").finish()
        assert views
        for view in views:
            for place in (0, view.storage_offset() * view.element_size()):
                tensors.memory_of(view)[place] ^= 1
                with pytest.raises(AssertionError, match="bytes differ"):
                    member.check()
                tensors.memory_of(view)[place] ^= 1

    with mock.patch.object(forms, "call", return_value=[]):
        member = Member(replace(case, kind="reduce", fault="count"), dist.group.WORLD, board)
        with pytest.raises(AssertionError, match="the fault raised no error"):
            Flight(member, "wait").finish()


@pytest.mark.pools("shm")
def test_every_tensor_is_checked(peers, tmp_path):
    Board.create(tmp_path, peers.size)
    peers.run(flips_are_caught, tmp_path)


def with_each_call(plant, *arguments):
    """A process of a job, which on rank 1 calls plant(member) before each operation."""

    def call(member, async_op, original=forms.call):
        if dist.get_rank() == 1:
            plant(member)
        return original(member, async_op)

    with mock.patch.object(forms, "call", call):
        rank.main(*arguments)


@functools.cache
def victim():
    """The index of a call in which rank 1 only receives, so that its own check must notice."""
    plan = Plan(PAIR.plan_seed, 2)
    return next(
        index
        for index, case in enumerate(map(plan.case, range(1, PAIR.count)), 1)
        if (case.form, case.root, case.callers, case.fault) == ("broadcast", 0, (0, 1), None)
    )


def corrupting(*arguments):
    def broadcast(tensor, *, async_op, original=dist.broadcast, **how):
        if dist.get_rank() == 0 or Board(arguments[-1]).issued(1) != victim():
            return original(tensor, async_op=async_op, **how)
        original(tensor, **how)
        tensors.memory_of(tensor)[tensor.storage_offset() * tensor.element_size()] ^= 1

    with mock.patch.object(dist, "broadcast", broadcast):
        rank.main(*arguments)


def hanging(*arguments):
    with_each_call(lambda member: member.board.issued(1) >= victim() and time.sleep(60), *arguments)


def leaking(*arguments):
    malloc = ctypes.CDLL(None).malloc
    with_each_call(lambda member: malloc(150), *arguments)


def test_corrupted_result_is_reported_with_its_replay():
    with pytest.raises(Failure) as raised:
        PAIR.run(corrupting)
    assert "bytes differ" in str(raised.value)
    assert f"ranks [1] were last at operation {victim()}: broadcast in" in str(raised.value)
    assert 'make soak SOAK_ARGS="--seed 5 --jobs shm-2 --operations 200"' in str(raised.value)


def test_job_that_hangs_is_ended():
    with pytest.raises(Failure, match="no rank has moved on for 1 s"):
        PAIR.run(hanging, patience_s=1)


def test_150_bytes_an_operation_show_and_the_other_rank_is_flat():
    job = Job("shm", 2, 0, 32 * ROUND)  # A window's leak must outweigh two threads' memory.
    reports = job.run(leaking)
    assert "an operation" in job.judge(reports[:1])
    with pytest.raises(Failure, match=r"rank 1: \+[\d,]+ heap bytes"):
        job.judge(reports)


@pytest.mark.parametrize(
    ("measure", "after_round", "leaks"),
    [
        ("heap bytes", lambda n: 60 * ROUND * n, True),
        ("heap bytes", lambda n: (2 << 20) * ((n > 17) + (n > 31)), False),  # A pool's peaks.
        ("heap bytes", lambda n: 90_000 * (n // 5 % 2 == 1), False),  # Threads that come and go.
        ("heap bytes", lambda n: 70_000 * (n // 5 % 2) + (n >= 20) * (1 << 20), False),  # Both.
        ("heap bytes", lambda n: 4000 * ROUND * n, True),  # Every step is a jump.
        ("heap bytes", lambda n: min(n, 10) << 20, False),  # The warm-up.
        ("resident bytes", lambda n: 4096 * ROUND * n, True),
        ("Python objects", lambda n: ROUND * n // 5, True),
        *[(name, lambda n: n, True) for name in ("mappings", "descriptors", "threads")],
    ],
)
def test_what_counts_as_growth(measure, after_round, leaks):
    (growth,) = memory.growths({measure: [*map(after_round, range(40))]})
    assert (growth.amount > growth.limit) == leaks
