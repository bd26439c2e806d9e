"""Registers the "densecoll" backend. torch runs this at the end of every `import torch`.

An exception here would break that import, and time spent here is spent by every program. So this
module stands outside the `collectives` package, which a user's own collectives.py could shadow, and
knows nothing of its insides. It loads the package at the first use, and the package then plugs in.

With DENSECOLL_REPLACE the package is loaded at once, which raises if replacing cannot work. Without
that variable, nothing in torch changes but the backends and the `env://` rendezvous.
"""

import atexit
import functools
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlparse


class Package(NamedTuple):
    """What torch's calls are passed on to."""

    create_backend: Callable[[Any, Any], Any]
    rendezvous: Callable[..., Any]
    is_densecoll: Callable[[object], bool]
    before_exit: Callable[[], None]


_package: Package | None = None
_replace: str | None = None  # DENSECOLL_REPLACE, as it was when the backend was registered.


def register() -> None:
    global _replace
    import torch
    import torch.distributed as dist

    if _replace is not None or not dist.is_available():
        return
    _replace = os.environ.get("DENSECOLL_REPLACE", "")
    dist.Backend.register_backend("densecoll", _create, extended_api=True, devices=["cpu", "cuda"])
    if int(torch.__version__.split(".")[1]) < 14:
        dist.Backend._plugins = _Plugins(dist.Backend._plugins)
    # register_rendezvous_handler() refuses a scheme that has a handler.
    handlers = getattr(sys.modules.get("torch.distributed.rendezvous"), "_rendezvous_handlers", {})
    if "env" in handlers:
        handlers["env"] = functools.partial(_rendezvous, handlers["env"])
    # Handlers run in reverse order. One that was registered with the first group would run before
    # those that the program had registered by then, which may still use a group.
    atexit.register(lambda: _package and _package.before_exit())
    if _replace:
        _load()


def plug_in(package: Package) -> str | None:
    """Called as the package is imported. Returns DENSECOLL_REPLACE, as `import torch` found it."""
    global _package
    _package = package
    register()  # torch's autoloading may be turned off.
    return _replace


class _Plugins(dict[str, Any]):
    """torch's table of plugins, with ours left out of keys().

    Before 2.14, any plugin in keys() leaves a group such as "cpu:gloo" with no default backend.
    Installing densecoll must not change programs that never ask for it.
    """

    def keys(self) -> Any:
        return {name: None for name in self if name != "DENSECOLL"}.keys()


def _shadow() -> str | None:
    """The file that `import collectives` would load, if that is not our package."""
    spec = None if _package else importlib.util.find_spec("collectives")
    ours = os.path.join(os.path.dirname(__file__), "collectives", "__init__.py")
    return spec.origin if spec and spec.origin != ours else None


def _load() -> Any:
    """None if the package's own import of torch is what has led here."""
    if other := _shadow():
        raise ImportError(f"densecoll: {other} hides the package `collectives`. Rename it.")
    importlib.import_module("collectives")
    return _package


def _create(group: Any, options: Any) -> Any:
    return _load().create_backend(group, options)


def _asks_for_densecoll() -> bool:
    """Reads the backend off the stack, since torch does not pass it to the rendezvous."""
    c10d = vars(sys.modules["torch.distributed.distributed_c10d"])
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "init_process_group" and frame.f_globals is c10d:
            backend = str(frame.f_locals.get("backend")).lower()
            return _package.is_densecoll(backend) if _package else "densecoll" in backend
    return False


def _rendezvous(stock: Callable[..., Iterator[Any]], url: str, **kwargs: Any) -> Iterator[Any]:
    """Another backend gets torch's own rendezvous, unless that lacks a variable of the user's."""
    query, is_ours = dict(parse_qsl(urlparse(url).query)), _asks_for_densecoll()
    place = [query.get(name) or os.environ.get(name.upper()) for name in ("rank", "world_size")]
    is_complete = all([*place, os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")])
    if is_ours or ((not is_complete or "_DENSECOLL_EXPORTED" in os.environ) and not _shadow()):
        timeout = kwargs.get("timeout", timedelta(minutes=30))
        yield _load().rendezvous(query, timeout, stock(url, **kwargs), is_ours, is_complete)
    else:
        yield from stock(url, **kwargs)
