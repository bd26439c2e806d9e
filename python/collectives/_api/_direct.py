"""The extension's direct calls, which check and run a plain blocking call with `out` in C++.

Each takes the process group, out, x, split_dim, concat_dim, op and dtype. It returns False, having
done nothing, if anything about the call is unusual or wrong.
"""

from collections.abc import Callable
from typing import Any


def _loading(name: str) -> Callable[..., bool]:
    """`import collectives` must work without the extension, so the first call looks it up."""

    def first_call(*arguments: Any) -> bool:
        from collectives._extension import _C

        function: Callable[..., bool] = getattr(_C, f"{name}_directly")
        globals()[name] = function
        return function(*arguments)

    return first_call


all_gather = _loading("all_gather")
reduce_scatter = _loading("reduce_scatter")
all_reduce = _loading("all_reduce")
all_to_all = _loading("all_to_all")
