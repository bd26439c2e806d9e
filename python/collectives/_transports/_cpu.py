"""Chooses a group's transport. Every decision rests on what the ranks exchanged, so all agree."""

import warnings
from collections.abc import Callable
from typing import Any

from collectives import _settings
from collectives._bootstrap import _launchers
from collectives._bootstrap._members import Connected, Members, Unavailable
from collectives._extension import _C
from collectives._transports import _gloo, _mpi, _shm

# The values of the setting `cpu`, in the order in which `auto` tries them, and why it takes each.
_CPU: dict[str, tuple[Callable[[Members, dict[str, Any]], Connected], str]] = {
    "shm": (_shm.connect, "all ranks are on one host"),
    "mpi": (_mpi.connect, "an MPI launcher started the ranks"),
    "gloo": (_gloo.connect, "gloo works anywhere"),
}


def without_parents_mpi(members: Members, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, with `auto` in place of `mpi` if a member was forked from an MPI rank.

    Such a worker inherits the variables that choose MPI for its parent, and cannot use MPI itself.
    """
    forcing = [name for name in ("cpu", "cuda") if settings[name] == "mpi"]
    if not forcing or not any(members.exchange(_launchers.is_forked_from_rank())):
        return settings
    variables = " and ".join(f"{_settings.variable(name)}=mpi" for name in forcing)
    warnings.warn(
        f'densecoll: group "{members.name}" takes auto in place of {variables}, since a forked '
        "child cannot use its parent's MPI.",
        stacklevel=2,
    )
    return settings | dict.fromkeys(forcing, "auto")


def connect_cpu(members: Members, settings: dict[str, Any]) -> tuple[_C.Connection, str]:
    """The connection for CPU tensors, and the reason for its transports."""
    forced, spans_hosts = settings["cpu"] != "auto", len(members.hosts) > 1
    reasons, surprises = [], []

    def note(name: str, why: Unavailable) -> None:
        reasons.append(f"not {name}, since {why}")
        surprises.extend([] if why.expected else reasons[-1:])

    order = ["mpi", "shm", "gloo"] if settings["reduce"] == "native" else [*_CPU]
    if spans_hosts:
        order.remove("shm")
    for name in [settings["cpu"]] if forced else order:
        connect, merit = _CPU[name]
        try:
            connected = connect(members, settings)
        except Unavailable as why:
            if forced:
                raise members.error(f"DENSECOLL_CPU={name} cannot work: {why}.") from None
            note(name, why)
            continue
        connection = connected.connection
        reasons.insert(0, f"DENSECOLL_CPU={name}" if forced else merit)
        # MPI's own sums need all of the data to go through MPI.
        if spans_hosts and not forced and (name, settings["reduce"]) != ("mpi", "native"):
            reasons[0] = f"the ranks are on {len(members.hosts)} hosts, and {merit}"
            try:
                connection = _with_shared_memory(members, settings, connection)
            except Unavailable as why:
                note("shm within hosts", why)
        if name == "gloo":
            _gloo.check_network(members, connection)
        if surprises:
            warnings.warn(f"densecoll: using {name}, and {'; '.join(surprises)}.", stacklevel=2)
        return connection, "; ".join(filter(None, [*reasons, connected.detail]))
    raise members.error(f"no transport works: {'; '.join(reasons)}.")


def _with_shared_memory(
    members: Members, settings: dict[str, Any], network: _C.Connection
) -> _C.Connection:
    local = _shm.connect_within_hosts(members, settings).connection
    return _C.ClusterConnection(_C.Topology(members.hosts), local, network, settings["workspace"])
