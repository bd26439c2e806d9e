"""The C++ keeps to the layers of docs/design.md, and the Python has one of each hook."""

import re

import pytest

from support.launch import ROOT

LAYERS = ["base", "layout", "kernels", "device", "transport", "engine", "backend", "bindings"]
COMMANDS = ("bench", "doctor")


def test_every_folder_is_a_layer():
    assert sorted(path.name for path in (ROOT / "csrc").iterdir()) == sorted(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_includes_only_those_below_it(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    for file in (ROOT / "csrc" / layer).rglob("*.*"):
        included = re.findall(r'^#include "(\w+)/', file.read_text(), re.MULTILINE)
        assert set(included) <= set(allowed), file


def python_files_with(pattern):
    """The commands are programs, and may do as they like."""
    files = [path for path in (ROOT / "python").rglob("*.py") if path.parent.name not in COMMANDS]
    return sorted(path.name for path in files if re.search(pattern, path.read_text(), re.MULTILINE))


def test_the_autoloader_lies_below_the_package():
    """It loads the package by name, and learns from plug_in() what to call."""
    (autoloader,) = (ROOT / "python").glob("*.py")
    assert not re.search(
        r"^ *(from|import) collectives|collectives\._", autoloader.read_text(), re.M
    )
    assert python_files_with(r"^ *(from|import) _densecoll") == ["__init__.py"]


@pytest.mark.parametrize(
    ("hook", "file"),
    [
        (r"atexit\.register", "_densecoll_autoload.py"),
        (r"os\._exit =", "_shutdown.py"),
        (r"register_at_fork", "_process.py"),
        (r"cmd=", "_pmi.py"),
    ],
)
def test_one_module_has_the_hook(hook, file):
    assert python_files_with(hook) == [file]
