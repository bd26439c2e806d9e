"""Registers the "densecoll" backend. torch runs this at the end of every `import torch`.

An exception here would break that import, and time spent here is spent by every program. So this
module loads nothing until it is needed, and stands outside the `collectives` package, which a
user's own collectives.py could shadow. It raises only if DENSECOLL_REPLACE is set and cannot work.
Without that variable, it changes nothing in torch but the backends and the `env://` rendezvous.
"""

import atexit
import contextlib
import importlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

_registered = False


def register() -> None:
    global _registered
    import torch.distributed as dist

    import _densecoll_torch_versions

    if _registered or not dist.is_available():
        return
    _registered = True
    dist.Backend.register_backend("densecoll", _create, extended_api=True, devices=["cpu", "cuda"])
    _densecoll_torch_versions.hide_from_other_groups()
    handlers = getattr(sys.modules.get("torch.distributed.rendezvous"), "_rendezvous_handlers", {})
    if "env" in handlers:
        handlers["env"] = _with_launchers(handlers["env"])
    # Registered this early, the hook runs after the program's own handlers, which may use a group.
    atexit.register(_before_exit)
    if os.environ.get("DENSECOLL_REPLACE"):
        importlib.import_module("_densecoll_replace").follow_variable()


def _shadowed() -> str | None:
    """The file that `import collectives` would load, if that is not our package."""
    from importlib.util import find_spec

    spec = find_spec("collectives")
    ours = os.path.join(os.path.dirname(__file__), "collectives", "__init__.py")
    return spec.origin if spec and spec.origin and spec.origin != ours else None


def _check_package() -> None:
    if other := _shadowed():
        raise ImportError(f"densecoll: {other} hides the package `collectives`. Rename it.")


def _create(group: Any, options: Any) -> Any:
    _check_package()
    from collectives._bootstrap._group import create_backend

    return create_backend(group, options)


def is_densecoll(backend: object) -> bool:
    """Whether a group that asks for this backend gets densecoll."""
    name, replacing = str(backend).lower(), sys.modules.get("_densecoll_replace")
    return "densecoll" in name or bool(replacing and replacing.applies_to(name))


def asks_for_densecoll() -> bool:
    """Reads the backend off the stack, since torch does not pass it to the rendezvous."""
    c10d = vars(sys.modules["torch.distributed.distributed_c10d"])
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "init_process_group" and frame.f_globals is c10d:
            return is_densecoll(frame.f_locals.get("backend"))
    return False


def lacks_a_variable(error: ValueError) -> bool:
    return "expected, but not set" in str(error)


def _with_launchers(stock: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
    """Another backend gets torch's own rendezvous, unless that lacks a variable of the user's."""

    def meet(url: str, **kwargs: Any) -> Any:
        if not (asks_for_densecoll() or os.environ.get("_DENSECOLL_EXPORTED")):
            try:
                return next(stock(url, **kwargs))
            except ValueError as error:
                if not lacks_a_variable(error) or _shadowed():
                    raise
        _check_package()
        from collectives._bootstrap._rendezvous import rendezvous

        return rendezvous(url, stock, **kwargs)

    def handler(url: str, **kwargs: Any) -> Iterator[Any]:
        yield meet(url, **kwargs)

    return handler


def _before_exit() -> None:
    if group := sys.modules.get("collectives._bootstrap._group"):
        group.before_exit()
    elif "collectives._api._mpi4py" in sys.modules and "mpi4py.MPI" in sys.modules:
        # The program means to use densecoll, and its other ranks may be waiting to make a group.
        with contextlib.suppress(ImportError):
            importlib.import_module("collectives._transports._mpi").abort_if_raised()
