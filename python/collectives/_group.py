"""Makes the backend of one process group. All set-up that needs every rank happens here."""

import time
from typing import Any

from collectives import _gpu, _launchers, _mpi, _settings, _transports
from collectives._extension import _C, instruction_set
from collectives._members import Members, ranks_in_words


def create_backend(group: Any, options: _settings.Options | None) -> _C.Backend:
    members = Members(group)
    with members.sharing_errors():
        settings = _settings.resolve(options)
        isa = instruction_set(settings["isa"])
    _compare(members, _settings.shared(settings))
    _launchers.export_local_rank()
    transport, name, reason = _transports.connect_cpu(members, settings)
    gpu = _gpu.Chooser(members, settings)
    return _C.Backend(
        transport=transport,
        name=name,
        reason=reason,
        isa=isa,
        exact=settings["reduce"] == "exact",
        assume=settings["agree"] == "assume",
        second=gpu.connect_second_transport(transport, name),
        choose_gpu=gpu.choose,
        timeout=members.timeout,
    )


def before_exit() -> None:
    """Runs as the interpreter shuts down. Groups outlive that, until the exit status is known."""
    if _mpi.finalized_by_others():
        _C.close_all_groups()  # No thread of ours may be inside MPI when they do.
    _C.stop_callbacks()
    # The thread of a gloo group beside ours drops its last tensors a little after wait() returns,
    # and aborts the process if the interpreter has gone by then. This gives it the GIL in time.
    time.sleep(0.05)


def _compare(members: Members, mine: dict[str, Any]) -> None:
    everyones = members.introduce(mine)
    for name in mine:
        holders: dict[Any, list[int]] = {}
        for rank, theirs in enumerate(everyones):
            holders.setdefault(theirs.get(name), []).append(rank)
        if len(holders) > 1:
            values = "; ".join(
                f"{value} on {ranks_in_words(who)}" for value, who in holders.items()
            )
            raise members.error(
                f"{_settings.variable(name)} must be the same on all ranks, but is {values}."
            )
