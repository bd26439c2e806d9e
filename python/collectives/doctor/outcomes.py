"""The self-tests' tensors, and how their results are checked.

Data is made and compared on the CPU. A device only copies whole buffers, so a wrong value is never
the work of torch's own kernels.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from collectives.bench.tensors import blank
from collectives.doctor.report import Finding, problem

_FILLER = -1


def data(seed: int, shape: Sequence[int], dtype: torch.dtype, below: int = 128) -> Tensor:
    """Whole numbers that any rank can make again, and that every type used here holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(below, shape, generator=generator, dtype=torch.int32).to(dtype)


class Operand:
    """A tensor with these values in that layout on the device, and the buffer that it lies in."""

    def __init__(self, values: Tensor, layout: str, device: torch.device) -> None:
        self._view = view = blank(layout, values.shape, values.dtype, values.device)
        self._host = view.new_empty(0).set_(view.untyped_storage()).fill_(_FILLER)
        view.copy_(values)
        self._buffer = self._host.to(device, copy=True)
        self.tensor = self._buffer.as_strided(view.shape, view.stride(), view.storage_offset())

    @classmethod
    def output(cls, like: Tensor, layout: str, device: torch.device) -> "Operand":
        return cls(torch.full_like(like, _FILLER), layout, device)

    def against(self, expected: Tensor) -> "Outcome":
        """Compares the whole buffer, since what lies between the elements must not change."""
        self._view.copy_(expected)
        return Outcome(int((self._buffer.cpu() != self._host).sum()), self._host.numel())


@dataclass(frozen=True)
class Outcome:
    wrong: int = 0
    checked: int = 0

    def __add__(self, other: "Outcome") -> "Outcome":
        return Outcome(self.wrong + other.wrong, self.checked + other.checked)


Cases = Mapping[str, Callable[[], Outcome]]


def findings(topic: str, cases: Cases, remedy: str) -> Iterator[Finding]:
    """Runs the cases in order. If one raises, its finding is the last."""
    sound = True
    for name, case in cases.items():
        try:
            outcome = case()
        except RuntimeError as error:
            yield problem(topic, f"{name} failed: {error}", remedy)
            return
        if outcome.wrong:
            sound = False
            what = f"{name} got {outcome.wrong} of {outcome.checked} values wrong."
            yield problem(topic, what, f"{remedy} Please report this, with the lines above.")
    if sound:
        yield Finding(topic, f"passed {', '.join(cases)}")
