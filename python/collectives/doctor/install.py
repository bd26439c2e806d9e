"""Checks torch, the extension, the CPU kernels, and that a program would find the backend."""

import importlib
import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

import torch

from collectives import __version__
from collectives._bootstrap import _replace
from collectives.doctor.report import Finding, problem

_PACKAGE = Path(__file__).resolve().parent.parent


def extension_problem() -> Finding | None:
    try:
        importlib.import_module("collectives._extension")
    except ImportError as error:
        return problem("build", error)
    return None


def findings(broken: Finding | None, isa: str) -> Iterator[Finding]:
    yield Finding("Python", f"{platform.python_version()} at {sys.executable}")
    yield Finding("torch", f"{torch.__version__} at {Path(torch.__file__).parent}")
    yield broken or _build()
    yield _registration()
    yield from _shadow()
    if not broken:
        yield _instruction_set(isa)


def _build() -> Finding:
    from collectives._extension import _C

    name = f"densecoll {__version__}"
    cuda = "with" if _C.has_kernels(torch.device("cuda", 0)) else "without"
    return Finding("build", f"{name} at {_PACKAGE}, for this torch, {cuda} CUDA kernels")


def _registration() -> Finding:
    if (switch := os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")) != "1":
        obstacle = f"TORCH_DEVICE_BACKEND_AUTOLOAD is {switch!r}"
    elif not metadata.entry_points(group="torch.backends", name="densecoll"):
        obstacle = "the package is on Python's path but not installed"
    else:
        return Finding("backend", "registered by `import torch`")
    if os.environ.get(_replace.VARIABLE):
        what = f"`import torch` ignores {_replace.VARIABLE}, since {obstacle}."
        return problem("backend", what, "Change that, or `import collectives` in the program.")
    return Finding("backend", f"programs must `import collectives` first, since {obstacle}")


def _shadow() -> Iterator[Finding]:
    """The `densecoll` command does not look in the current folder, but a script there does."""
    spec = PathFinder.find_spec("collectives", [os.curdir])
    if spec and spec.origin and (file := Path(spec.origin).resolve()) != _PACKAGE / "__init__.py":
        what = f"{file} hides the package `collectives` from programs in this folder."
        yield problem("backend", what, "Rename it.")


def _instruction_set(setting: str) -> Finding:
    from collectives._extension import _C, instruction_set

    try:
        chosen = instruction_set(setting)
    except ValueError as error:
        return problem("CPU kernels", error)
    usable = " and ".join(_C.instruction_sets())
    return Finding("CPU kernels", f"{chosen}; this {platform.machine()} processor runs {usable}")
