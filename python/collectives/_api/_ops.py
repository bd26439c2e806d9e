"""The custom operators `torch.ops.densecoll.*`, behind the functions of _functional.py.

Those functions have checked the arguments, but for extents that a compiler did not know. An
operator takes x, its parameters, the group's name, and the order in memory of its result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.distributed.distributed_c10d import _resolve_process_group

from _densecoll_torch_versions import keep_compiled_order, keep_out_of_recomputation
from collectives._api import _calls, _gradients, _shapes
from collectives._api._pending import Pending
from collectives._api._shapes import resized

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
        keep_compiled_order(operator)
        keep_out_of_recomputation(operator)
        return traced(*args, **kwargs)

    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"densecoll::{name}", while_tracing, lib=_library)
    _library._register_effectful_op(f"densecoll::{name}", EffectType.ORDERED)


@dataclass(frozen=True)
class _Collective:
    """`check` and `result` take the operator's arguments before the order."""

    name: str
    parameters: str
    check: Callable[..., object]
    result: Callable[..., tuple[list[int], torch.dtype | None]]

    def allocate(self, arguments: tuple[Any, ...], order: Any) -> Tensor:
        x = arguments[0]
        shape, dtype = self.result(*arguments)
        if order is None:
            order = _shapes.known_memory_order(x.shape, x.stride())
        return _shapes.allocated(shape, order, dtype or x.dtype, x)

    def fill(self, out: Tensor, arguments: tuple[Any, ...], async_op: bool) -> Any:
        return getattr(_calls, f"{self.name}_into")(out, *arguments, async_op)

    def gradient(self, gradient: Tensor, saved: tuple[Any, ...]) -> Tensor:
        return getattr(_gradients, self.name)(gradient, *saved)  # type: ignore[no-any-return]

    def define(self) -> None:
        count = self.parameters.count(",") + 3

        def split(args: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any]:
            # The dispatcher leaves out an argument that has its default.
            return args[:count], args[count] if len(args) > count else None

        def run(*args: Any) -> Tensor:
            arguments, order = split(args)
            try:
                self.check(*arguments)
            except ValueError:
                _calls.tell_peers(_resolve_process_group(arguments[-1]), self.name, args[0])
                raise
            out = self.allocate(arguments, order)
            self.fill(out, arguments, async_op=False)
            return out

        def traced(*args: Any) -> Tensor:
            arguments, order = split(args)
            return self.allocate(
                arguments, _shapes.memory_order(args[0]) if order is None else order
            )

        def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            ctx.saved = _saved_of(inputs[:count])

        def gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
            return self.gradient(gradient, ctx.saved), *[None] * (len(ctx.needs_input_grad) - 1)

        schema = f"{self.name}(Tensor x, {self.parameters}, str group, int[]? order=None) -> Tensor"
        define_ordered(schema, run, traced, (torch.Tag.needs_exact_strides,))
        torch.library.register_autograd(
            f"densecoll::{self.name}", gradients, setup_context=save, lib=_library
        )


def _saved_of(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return arguments[0].shape, arguments[0].dtype, *arguments[1:]


def _check_all_gather(x: Tensor, dim: int, sizes: list[int], rank: int, *rest: object) -> None:
    _shapes.check_sizes(sizes, len(sizes), "sizes")
    _shapes.check_own_size(x, dim, sizes, rank)


def _check_reduce_scatter(x: Tensor, dim: int, sizes: list[int], *rest: object) -> None:
    _shapes.check_sizes(sizes, len(sizes), "sizes")
    _shapes.check_total_size(x, dim, sizes)


def _check_all_to_all(x: Tensor, *arguments: Any) -> None:
    split_dim, _, split_sizes, concat_sizes, *_ = arguments
    _shapes.check_sizes(split_sizes, len(split_sizes), "split_sizes")
    _shapes.check_sizes(concat_sizes, len(split_sizes), "concat_sizes")
    _shapes.check_total_size(x, split_dim, split_sizes, "split_")
    _shapes.check_own_part(x, *arguments[:-1])


_COLLECTIVES = {
    collective.name: collective
    for collective in (
        _Collective(
            "all_gather",
            "int dim, SymInt[] sizes, int rank, ScalarType? dtype",
            _check_all_gather,
            lambda x, dim, sizes, _, dtype, group: (resized(x.shape, dim, sum(sizes)), dtype),
        ),
        _Collective(
            "reduce_scatter",
            "int dim, SymInt[] sizes, int rank, str op, float factor, ScalarType? dtype",
            _check_reduce_scatter,
            lambda x, dim, sizes, rank, *rest: (resized(x.shape, dim, sizes[rank]), rest[-2]),
        ),
        _Collective(
            "all_reduce",
            "str op, float factor, ScalarType? wire_dtype",
            lambda *_: None,
            lambda x, *_: (list(x.shape), None),
        ),
        _Collective(
            "all_to_all",
            "int split_dim, int concat_dim, SymInt[] split_sizes, SymInt[] concat_sizes, int rank",
            _check_all_to_all,
            lambda x, *how: (_shapes.exchanged(x.shape, *how[:-1]), None),
        ),
    )
}
for _collective in _COLLECTIVES.values():
    _collective.define()

define_ordered(
    "exchange_extents(Tensor x, SymInt[] extents, str group) -> Tensor",
    _calls.exchange_extents,
    lambda x, extents, group: torch.empty(
        _resolve_process_group(group).size(), dtype=torch.int64, device="cpu"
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
    def forward(ctx: Any, x: Tensor, name: str, arguments: tuple[Any, ...], order: Any) -> Tensor:
        ctx.name, ctx.saved = name, _saved_of(arguments)
        return _COLLECTIVES[name].allocate(arguments, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _COLLECTIVES[ctx.name].gradient(gradient, ctx.saved), None, None, None


def call(
    name: str, arguments: tuple[Any, ...], out: Tensor | None, order: Any, async_op: bool
) -> Tensor | Pending:
    """Runs a collective on checked arguments."""
    x = arguments[0]
    if (out is None and not async_op) or _needs_operator(x, out):
        result: Tensor = getattr(torch.ops.densecoll, name)(_opaque(x), *arguments[1:], order)
        # A compiler keeps in order only operators that write no argument.
        result = result if out is None else out.copy_(result)
        return Pending(result, None) if async_op else result
    if out is None:
        out = _Started.apply(x, name, arguments, order)  # type: ignore[no-untyped-call]
    else:
        torch.autograd.graph.increment_version(out)
    work = _COLLECTIVES[name].fill(out, arguments, async_op)
    return Pending(out, work) if async_op else out


def _needs_operator(x: Tensor, out: Tensor | None) -> bool:
    """Whether a tracer, or a subclass such as a fake tensor, has to see the call."""
    if torch.compiler.is_compiling():
        return True
    plain = Tensor.__torch_dispatch__
    return (
        type(x).__torch_dispatch__ is not plain
        or (out is not None and type(out).__torch_dispatch__ is not plain)
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def _opaque(x: Tensor) -> Tensor:
    """x, in a form that a compiler cannot take for a constant.

    While it traces, torch really runs an operator whose input is a constant of one element, such as
    `torch.tensor([len(x)])`. The peers would see a collective that the program never made.
    """
    if torch.compiler.is_compiling() and _shapes.surely(x.numel() <= 1):
        return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
    return x
