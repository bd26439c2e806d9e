"""The custom operators `torch.ops.densecoll.*`, behind the functions of _functional.py.

Those functions have checked the arguments, but for extents that a compiler did not know. An
operator takes x, the fields of a Collective, and the order in memory of its result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from collectives import _torch
from collectives._api import _calls, _shapes
from collectives._api._collectives import REVERSE, Collective
from collectives._api._pending import Pending

_library = torch.library.Library("densecoll", "DEF")


def define_ordered(
    schema: str, run: Callable[..., Any], traced: Callable[..., Any], tags: tuple[Any, ...] = ()
) -> None:
    """Defines an operator that communicates, which a compiler must neither drop nor reorder: it
    could do so on one rank and not on another. `traced` gives its results on fake tensors.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))

    def while_tracing(*args: Any, **kwargs: Any) -> Any:
        operator = getattr(torch.ops.densecoll, name).default
        _torch.keep_compiled_order(operator)
        _torch.keep_out_of_recomputation(operator)
        return traced(*args, **kwargs)

    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"densecoll::{name}", while_tracing, lib=_library)
    _torch.declare_ordered(_library, f"densecoll::{name}")


def _allocate(collective: Collective, x: Tensor, order: Any) -> Tensor:
    shape, dtype = collective.result(x)
    if order is None:
        order = _shapes.known_memory_order(x.shape, x.stride())
    return _shapes.allocated(shape, order, dtype, x)


def _define(name: str) -> None:
    count = len(Collective._fields) - 1

    def split(args: tuple[Any, ...]) -> tuple[Collective, Any]:
        # The dispatcher leaves out an argument that has its default.
        return Collective(name, *args[:count]), args[count] if len(args) > count else None

    def run(x: Tensor, *args: Any) -> Tensor:
        collective, order = split(args)
        try:
            collective.check(x)
        except ValueError:
            _calls.tell_peers(_torch.group_named(collective.group), name, x)
            raise
        out = _allocate(collective, x, order)
        collective.fill(out, x, async_op=False)
        return out

    def traced(x: Tensor, *args: Any) -> Tensor:
        collective, order = split(args)
        return _allocate(collective, x, _shapes.memory_order(x) if order is None else order)

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.saved = split(inputs[1:])[0], inputs[0].shape, inputs[0].dtype

    schema = (
        f"{name}(Tensor x, int split_dim, SymInt[] split_sizes, int concat_dim, "
        "SymInt[] concat_sizes, int rank, str op, float factor, ScalarType? dtype, str group, "
        "int[]? order=None) -> Tensor"
    )
    define_ordered(schema, run, traced, (torch.Tag.needs_exact_strides,))
    torch.library.register_autograd(
        f"densecoll::{name}", _gradients, setup_context=save, lib=_library
    )


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    collective, shape, dtype = ctx.saved
    return collective.gradient(gradient, shape, dtype), *[None] * (len(ctx.needs_input_grad) - 1)


for _name in REVERSE:
    _define(_name)
define_ordered(
    "exchange_extents(Tensor x, SymInt[] extents, str group) -> Tensor",
    _calls.exchange_extents,
    lambda x, extents, group: torch.empty(
        _torch.group_named(group).size(), dtype=torch.int64, device="cpu"
    ),
)


def extents_of_peers(x: Tensor, extents: list[int], group: str) -> list[int]:
    """See _calls.exchange_extents()."""
    found: list[int] = torch.ops.densecoll.exchange_extents(
        _opaque(x.detach()), extents, group
    ).tolist()
    return found


class _Started(torch.autograd.Function):
    """Gives the result of an asynchronous call the gradient of its operator."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, collective: Collective, order: Any) -> Tensor:
        ctx.saved = collective, x.shape, x.dtype
        return _allocate(collective, x, order)

    backward = staticmethod(_gradients)


def call(
    collective: Collective, x: Tensor, out: Tensor | None, order: Any, async_op: bool
) -> Tensor | Pending:
    """Runs a collective on checked arguments."""
    if (out is None and not async_op) or _needs_operator(x, out):
        result = collective.call_operator(_opaque(x), order)
        # A compiler keeps in order only operators that write no argument.
        result = result if out is None else out.copy_(result)
        return Pending(result, None) if async_op else result
    if out is None:
        out = _Started.apply(x, collective, order)  # type: ignore[no-untyped-call]
    else:
        torch.autograd.graph.increment_version(out)
    work = collective.fill(out, x, async_op)
    return Pending(out, work) if async_op else out


def _needs_operator(x: Tensor, out: Tensor | None) -> bool:
    """Whether a tracer, or a subclass such as a fake tensor, has to see the call."""
    if torch.compiler.is_compiling():
        return True
    plain = Tensor.__torch_dispatch__
    return (
        type(x).__torch_dispatch__ is not plain
        or (out is not None and type(out).__torch_dispatch__ is not plain)
        or _torch.is_traced_by_proxy()
    )


def _opaque(x: Tensor) -> Tensor:
    """x, in a form that a compiler cannot take for a constant.

    While it traces, torch really runs an operator whose input is a constant of one element, such as
    `torch.tensor([len(x)])`. The peers would see a collective that the program never made.
    """
    if torch.compiler.is_compiling() and _shapes.surely(x.numel() <= 1):
        return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
    return x
