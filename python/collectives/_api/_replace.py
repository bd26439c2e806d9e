"""DENSECOLL_REPLACE, from Python."""

from collections.abc import Iterable

import _densecoll_replace


def replace(backend: str | Iterable[str], *more: str) -> None:
    """From now on, a group that asks for one of these backends, or for none, gets densecoll.

    They are any of "nccl", "gloo" and "mpi", as in `replace("nccl", "gloo")`. They take the place
    of DENSECOLL_REPLACE and of any earlier call, so `replace([])` turns replacement off. Groups
    that exist stay as they are. Every rank must make the same call.
    """
    is_list = isinstance(backend, Iterable) and not isinstance(backend, str)
    given = [*(backend if is_list else [backend]), *more]
    names = [name for name in given if isinstance(name, str)]
    if len(names) < len(given):
        raise TypeError(
            f'densecoll: replace() takes the names of backends, such as "nccl", not {given!r}.'
        )
    parsed = _densecoll_replace.parse(",".join(names), "the argument of replace()")
    _densecoll_replace.start(parsed, "collectives.replace")
