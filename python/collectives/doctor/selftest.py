"""The self-tests of a transport and of the CUDA kernels, with every value checked."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from collectives import _settings
from collectives._harness import kernels
from collectives._harness.operations import Case, Operands, through_torch
from collectives._harness.tensors import Operand
from collectives.doctor.report import Finding, counted, problem

Tests = Mapping[str, Callable[[], int]]  # Each returns the number of wrong values.


def of_transport(device: torch.device, group: Any) -> Tests:
    """Each is collective. The group must hold all ranks, and None is the default group."""
    images, last = (2, 3, 9, 7), dist.get_world_size() - 1
    mixed = "channels_last" if _settings.resolve()["agree"] == "assume" else "mixed"

    def test(case: Case, seed: int = 0, **keywords: bool) -> int:
        operands = Operands(case, device, seed)
        operands.reset()
        work = through_torch(case, *operands.tensors, group)(**keywords)
        if keywords:
            work.wait()
        return operands.count_wrong()

    def reused_memory(seed: int) -> int:
        """Finds a transport that remembers GPU memory by its address after that has been freed."""
        torch.cuda.empty_cache()
        # From 10 MiB on, torch gives a tensor a cudaMalloc of its own.
        return test(
            Case("broadcast", torch.int32, "contiguous", (3, 1, 1, 1 << 20), root=last), seed
        )

    cases = {
        "all_reduce": Case("all_reduce", torch.float16, "channels_last", images, "sum"),
        "all_gather": Case("all_gather", torch.bfloat16, mixed, images, lists=True),
        "reduce_scatter": Case(
            "reduce_scatter", torch.float32, "stepped", images, "sum", lists=True
        ),
        # Transports have paths of their own for large contiguous tensors.
        "broadcast": Case("broadcast", torch.int32, "contiguous", (1, 1, 1, 1 << 20), root=last),
        "send/recv": Case("sendrecv", torch.int64, mixed, images),
    }
    tests: dict[str, Callable[[], int]] = {n: functools.partial(test, c) for n, c in cases.items()}
    if device.type != "cpu":
        # An asynchronous call runs on the group's own stream, and not on the caller's.
        flat = Case("all_gather", torch.float16, "channels_last", (2, 64, 28, 28))
        tests["async flat all_gather"] = lambda: test(flat, async_op=True)
        tests["reused memory"] = lambda: reused_memory(1) + reused_memory(2)
    return tests


def of_kernels(device: torch.device) -> Tests:
    # The rows of "narrowed" have gaps between them, and start at no multiple of 16 bytes.
    layouts = ("channels_last", "transposed", "stepped", "narrowed")
    shapes = ((2, 64, 16, 16), (3, 3, 37, 29))  # Whole tiles, and three channels with odd extents.
    widths = (torch.int8, torch.float16, torch.float32, torch.int64)

    def test(check: Callable[[Operand, str], int], *dtypes: torch.dtype) -> int:
        choices = itertools.product(layouts, shapes, dtypes)
        return sum(check(Operand(*choice, device), "portable") for choice in choices)

    return {
        "pack": lambda: test(kernels.pack, *widths),
        "unpack": lambda: test(kernels.unpack, *widths),
        "reduce": lambda: test(kernels.reduce, torch.float16, torch.bfloat16, torch.float32),
    }


def findings(topic: str, tests: Tests, remedy: str) -> Iterator[Finding]:
    """Runs the tests in order. If one raises, its finding is the last."""
    sound = True
    for name, test in tests.items():
        try:
            wrong = test()
        except RuntimeError as error:
            yield problem(topic, f"{name} failed: {error}", remedy)
            return
        if wrong:
            sound = False
            what = f"{name} got {counted(wrong, 'value')} wrong."
            yield problem(topic, what, f"{remedy} Please report this, with the lines above.")
    if sound:
        yield Finding(topic, f"passed {', '.join(tests)}")
