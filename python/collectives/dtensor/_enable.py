"""enable(): gives DTensor a `__torch_function__`, which looks each call up in _stock_calls.py.

Two things that torch does never reach that hook: it moves shards, and it runs a checkpoint again
after the `with` has ended. The functions that do those are wrapped for as long as the hook is in.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from collectives.dtensor import _private, _stock_calls
from collectives.dtensor._attention import STRATEGIES, Strategy

_Function = Callable[..., Any]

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
                _tag_compiled_graphs()


def enable(*, attention: Strategy = "gather") -> Enabled:
    """Makes torch's own functions take our paths on DTensors, so that a model runs unchanged.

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


def _install() -> None:
    def replace(owner: Any, name: str, value: Any) -> None:
        _undo.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, value)

    # Dynamo would otherwise compile the hook, wherever a graph break leaves a DTensor to Python.
    replace(DTensor, "__torch_function__", classmethod(torch.compiler.disable(_dispatch)))
    for module, name in _private.MOVES_SHARDS:
        replace(module, name, _tagging(_stock_calls.moving_shards(getattr(module, name))))
    replace(DTensor, "redistribute", _tagging(_stock_calls.redistributing(DTensor.redistribute)))
    for kind, name in _private.STARTS_A_CHECKPOINT:
        replace(kind, name, _recomputing_as_now(getattr(kind, name)))


# These run the program's own code, or call a function that we take, so the hook has to stay on
# inside them. Otherwise it would be off in every hook and recomputation of a backward.
_OUTER = {
    Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
    F.multi_head_attention_forward,
}


def _dispatch(
    cls: type, func: _Function, kinds: Sequence[Any], args: Any = (), kwargs: Any = None
) -> Any:
    kwargs = kwargs or {}
    if rule := _stock_calls.RULES.get(func):
        options = {"strategy": _strategy()} if rule is _stock_calls.attention else {}
        with _private.DisableTorchFunctionSubclass():
            result = _tagging(rule)(func, *args, **kwargs, **options)
        if result is not NotImplemented:
            return result
    if len(kinds) > 1:  # Another subclass gets the call as if DTensor had no say.
        others = tuple(kind for kind in kinds if not issubclass(kind, cls))
        for kind in others:
            if kind is not Tensor:
                return kind.__torch_function__(func, others, args, kwargs)
    if func in _OUTER:
        return _private.redispatch(func, kinds, args, kwargs)
    with _private.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def _tagging(function: _Function) -> _Function:
    def tagged(*args: Any, **kwargs: Any) -> Any:
        if any(map(_private.is_fake, (*args, *kwargs.values()))):
            _tag_compiled_graphs()
        return function(*args, **kwargs)

    return tagged


def _tag_compiled_graphs() -> None:
    """The compiler's cache knows a graph by the stock calls in it, and the ranks share that cache.

    What a rule traces depends on the rank and the strategy. The tag is set while a call is traced,
    since it is one thread's own, and enable() may come before there is a rank.
    """
    config, mark = torch.compiler.config, " densecoll:"
    ours = f"{mark}{dist.get_rank()}:{_strategy()}" if _active else ""
    config.cache_key_tag = config.cache_key_tag.partition(mark)[0] + ours


def _recomputing_as_now(start: _Function) -> _Function:
    """A checkpoint's recomputation must take the paths that forward took, even after the `with`."""

    def start_enabled(state: Any, function: _Function, *args: Any, **kwargs: Any) -> Any:
        attention = _strategy()

        def enabled(*inputs: Any, **options: Any) -> Any:
            with enable(attention=attention):
                return function(*inputs, **options)

        return start(state, enabled, *args, **kwargs)

    return start_enabled
