"""One rank's side of a case: everyone's data, its own tensors, and what they must hold after."""

import functools

import torch

from support import tensors
from support.pool import groups_operands, reduces_in_any_order
from support.tensors import Layout, Scene

# tensors.reduced takes integers through Python, which is too slow here. Only AVG needs that.
_INTEGER_FOLDS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Member:
    def __init__(self, case, group, board):
        self.group, self.board = group, board
        self.rank, self.everyone = group.rank(), range(group.size())
        self.case = case.as_called_by(self.rank)
        self.choice = case.choices[self.rank]
        self.is_root = self.rank == self.case.root
        self.other_checks = []
        self._scene = Scene(self.case.dtype)
        self._own_fault = case.fault if self.rank == case.other else None
        self._any_order = (
            case.reduces
            and (case.group.options or {}).get("reduce") != "exact"
            and reduces_in_any_order(case.dtype, group)
        )

    @property
    def in_place(self):
        return self.choice.in_place and self._own_fault != "overlap"

    @property
    def op(self):
        name = "BAND" if self._own_fault == "meaningless" else self.case.op
        return tensors.reduce_op(name, _factor(self.rank))

    def block(self, sender, receiver=0, part=0):
        """What one rank has for another, in tensor number `part` of the call."""
        case = self.case
        rows = case.rows[0 if case.reduces else sender][receiver]
        shape = (rows >> 2 * part, *case.rest)
        expanded = case.choices[sender].expanded
        stored = tuple(1 if d == expanded > 0 else n for d, n in enumerate(shape))
        seed = case.seed << 8 | part << 6 | sender << 3 | receiver  # torch keeps 32 bits.
        if (
            case.reduces
            and case.op == "PRODUCT"
            and case.dtype.is_complex
            and groups_operands(self.group)
        ):
            # The sign of a zero depends on the grouping, and no product of these has a zero part.
            real = 5.0 + 2 * tensors.operands(stored, torch.bool, seed)
            return torch.complex(real, torch.full_like(real, 2)).to(case.dtype).expand(shape)
        if case.reduces or case.dtype == torch.bool:
            return tensors.operands(stored, case.dtype, seed, self._any_order).expand(shape)
        return tensors.noise(stored, case.dtype, seed).expand(shape)

    def total(self, receiver=0, part=0):
        blocks = [self.block(sender, receiver, part) for sender in self.everyone]
        if self.case.dtype in tensors.INTEGERS and self.case.op in _INTEGER_FOLDS:
            return functools.reduce(_INTEGER_FOLDS[self.case.op], blocks).contiguous()
        return tensors.reduced(blocks, self.case.op, [*map(_factor, self.everyone)])

    def input(self, values):
        layout = self._fitted(self.choice.source, values)
        if not self.choice.expanded:
            return self._scene.input(self._shaped(values), layout)
        dimension = self.choice.expanded + self._stacked(values)
        return self._scene.input(values.narrow(dimension, 0, 1), layout).expand(values.shape)

    def output(self, values, before=None):
        """A tensor that must come to hold `values`, or after a fault be as it was."""
        layout, values = self._fitted(self.choice.target, values), self._shaped(values)
        before = None if before is None else self._shaped(before)
        if not self.case.fault:
            return self._scene.output(values, layout, before)
        if before is None:
            before = tensors.noise(values.shape, values.dtype, self.case.seed)
        view = self._scene.input(before, layout)
        if self._own_fault == "overlap" and len(view) > 1:
            return view[:1].expand(view.shape)
        return view

    def check(self):
        self._scene.check()
        for check in self.other_checks:
            check()

    def _stacked(self, values):
        return values.dim() > 1 + len(self.case.rest)

    def _shaped(self, values):
        if not self.choice.reshaped:
            return values
        return values.reshape(*values.shape[: 1 + self._stacked(values)], *self.case.rest[::-1])

    def _fitted(self, layout, values):
        if not self._stacked(values):
            return layout
        order = (0, *(d + 1 for d in layout.order))
        return Layout(order, (1, *layout.steps), (0, *layout.pads), layout.offset)


def _factor(rank):
    return 0.5 + rank
