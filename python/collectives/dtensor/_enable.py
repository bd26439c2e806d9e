"""enable(): installs the replacements of _stock_calls.py in torch, and takes them out again."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor, _api, _dispatch, _redistribute
from torch.utils import checkpoint

from collectives.dtensor import _stock_calls
from collectives.dtensor._attention import STRATEGIES, Strategy

# The state is the process's and not a thread's, since autograd runs backward on threads of its own.
_lock = threading.Lock()
_active: list["Enabled"] = []
_undo = contextlib.ExitStack()


class Enabled:
    """What enable() returns. Leaving its `with`, or `disable()`, undoes that call."""

    def __init__(self, attention: Strategy) -> None:
        self.attention = attention

    def __enter__(self) -> "Enabled":
        with _lock:
            if not _active:
                _install()
            if self not in _active:
                _active.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()

    def disable(self) -> None:
        with _lock:
            if self in _active:
                _active.remove(self)
            if not _active:
                _undo.close()


def enable(*, attention: Strategy = "gather") -> Enabled:
    """Makes torch's interpolate, attention, squeeze and redistribute take our paths on DTensors.

    It acts at once, on all threads, and until its `with` ends, if it has one. Calls nest.
    `attention` is the `strategy` of scaled_dot_product_attention(), and the latest call's counts.
    """
    if attention not in STRATEGIES:
        raise ValueError(
            f"densecoll: attention is {attention!r}, but must be one of {', '.join(STRATEGIES)}."
        )
    return Enabled(attention).__enter__()


def _strategy() -> Strategy:
    latest = _active[-1:]  # Another thread may have just disabled the last.
    return latest[0].attention if latest else STRATEGIES[0]


def _replace(owner: Any, name: str, value: Any) -> None:
    _undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, value)


def _install() -> None:
    _replace(DTensor, "__torch_function__", _stock_calls.torch_function(_strategy))
    _replace(DTensor, "redistribute", _stock_calls.redistribute_method(DTensor.redistribute))
    name = "redistribute_local_tensor"
    for module in (_api, _dispatch, _redistribute):
        _replace(module, name, _stock_calls.redistribute_local_tensor(getattr(module, name)))
    _follow_checkpoints()
    _extend_cache_keys()


def _extend_cache_keys() -> None:
    """AOTAutograd's cache knows a graph by the stock calls in it, and the ranks share that cache.

    What we trace for such a call depends on the rank and on the strategy. torch's `cache_key_tag`
    cannot hold those: it is one thread's own, and enable() may come before there is a rank.
    """
    # This loads part of inductor, which a program that never calls enable() does not need.
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails

    start = AOTAutogradCacheDetails.__init__

    def start_extended(details: Any, *args: Any, **kwargs: Any) -> None:
        start(details, *args, **kwargs)
        details.densecoll = (dist.get_rank() if dist.is_initialized() else 0), _strategy()

    _replace(AOTAutogradCacheDetails, "__init__", start_extended)


def _as_now(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with enable() in force as it is now, whenever it is called."""
    attention = _strategy()

    def enabled(*args: Any, **kwargs: Any) -> Any:
        with enable(attention=attention):
            return function(*args, **kwargs)

    return enabled


def _follow_checkpoints() -> None:
    """A checkpoint's recomputation must take the paths that forward took, even after the `with`."""
    start, forward = checkpoint._CheckpointFrame.__init__, checkpoint.CheckpointFunction.forward

    def start_enabled(frame: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        start(frame, _as_now(recompute), *args, **kwargs)

    def forward_enabled(ctx: Any, function: Any, *args: Any) -> Any:
        return forward(ctx, _as_now(function), *args)  # type: ignore[no-untyped-call]

    _replace(checkpoint._CheckpointFrame, "__init__", start_enabled)
    _replace(checkpoint.CheckpointFunction, "forward", staticmethod(forward_enabled))
