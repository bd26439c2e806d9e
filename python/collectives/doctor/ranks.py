"""How the doctor's ranks communicate: through the store, which works when no group does."""

import os
from collections.abc import Iterable
from dataclasses import astuple, replace
from datetime import timedelta

import torch.distributed as dist

from collectives._bootstrap._members import Members, ranks_in_words
from collectives._settings import variable
from collectives.doctor.report import Finding, problem

_MUCH_LATER = timedelta(minutes=5)


def meet(timeout: timedelta) -> Members:
    """Finds the other ranks in the way that init_process_group does."""
    # The caller's deadline must come before the rendezvous's, which aborts and names no remedy.
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout + _MUCH_LATER))
    members = Members.of(dist.PrefixStore("doctor", store), rank, size, "doctor", timeout)
    members.doing = "checking"
    members.introduce(None, os.environ.get(variable("host_id"), "").strip())
    members.timeout = 2 * timeout  # From here on, a peer may first wait out a timeout of its own.
    return members


def pooled(members: Members, mine: Iterable[Finding]) -> list[Finding]:
    """All ranks' findings, each once and by topic. Those that only some have name their ranks."""
    mine = list(mine)
    try:
        everyones = members.exchange([astuple(finding) for finding in mine])
    except dist.DistError as error:  # This rank may have seen why the other is gone.
        seen = [finding.text.splitlines()[0] for finding in mine if finding.problem]
        raise dist.DistError("\nBefore that: ".join([str(error), *seen])) from None
    holders: dict[Finding, list[int]] = {}
    for rank, theirs in enumerate(everyones):
        for fields in theirs:
            holders.setdefault(Finding(*fields), []).append(rank)
    topics = [finding.topic for finding in holders]
    return [
        replace(finding, ranks=ranks_in_words(ranks) if len(ranks) < members.size else "")
        for finding, ranks in sorted(holders.items(), key=lambda item: topics.index(item[0].topic))
    ]


def make_default_group(members: Members, timeout: timedelta) -> list[Finding]:
    """Returns all ranks' problems with that."""
    store, rank, size = members.store_for("self-test"), members.rank, members.size
    try:
        dist.init_process_group(
            "densecoll", store=store, rank=rank, world_size=size, timeout=timeout
        )
    except (RuntimeError, ValueError) as error:
        remedy = "Give all ranks the same DENSECOLL_* variables, and unset one that cannot work."
        return pooled(members, [problem("group", error, remedy)])
    return pooled(members, [])
