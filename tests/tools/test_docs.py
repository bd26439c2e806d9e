"""The README and docs/: their snippets give the right results, and their links lead somewhere."""

import os
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support import snippet_checks
from support.launch import ROOT, SLOW_IMPORTS, Plain, forked_python, job, run
from support.programs import say

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_readme_lists_every_page():
    assert all(f"](docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def snippets(page):
    return re.findall(r"```python\n(?!>>>)(.*?)```", page.read_text(), re.DOTALL)


def checks_the_snippets():
    """Each may take `torch`, `dist` and a default group for granted."""
    for page in (page for page in PAGES if page != TUTORIAL):
        checks = snippet_checks.BY_PAGE.get(page.name, [])
        assert len(checks) == len(snippets(page)), f"each snippet of {page.name} needs a check"
        for snippet, check in zip(snippets(page), checks, strict=True):
            if "init_process_group" not in snippet:
                dist.init_process_group("densecoll")
            names, drawn = {"torch": torch, "dist": dist}, []

            def randn(*shape, drawn=drawn, original=torch.randn):
                drawn.append(original(*shape))
                return drawn[-1].clone()

            with mock.patch.object(torch, "randn", randn):
                exec(snippet, names)
            everyones = [None] * dist.get_world_size()
            dist.all_gather_object(everyones, drawn, dist.new_group(backend="gloo"))
            check(SimpleNamespace(**names), *zip(*everyones, strict=True))
            dist.destroy_process_group()
    say("checked")


def test_snippets(any_mpi):
    env = {"DENSECOLL_CPU": ""}
    output = any_mpi.run(2, *job(checks_the_snippets), env=env, preload=SLOW_IMPORTS).check()
    assert output.count("checked") == 2


def tutorial_commands():
    lines = re.findall(r"```sh\n(.*?)\n```", TUTORIAL.read_text(), re.DOTALL)
    return [line for line in "\n".join(lines).splitlines() if not line.startswith("pip ")]


def tutorial_programs():
    programs = r"Save this as `(\w+\.py)`:\n\n```python\n(.*?)```"
    return dict(re.findall(programs, TUTORIAL.read_text(), re.DOTALL))


def doctor_passes(output):
    assert "shared memory" in output and output.endswith("No problems found.\n"), output


def gathers_over_shm(output):
    """The program itself asserts its results."""
    assert re.search(r"^cpu: shm .*bytes packed \d+, .*staged \d+$", output, re.MULTILINE), output


def trains_as_one_process_does(output):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    optimizer, batches = torch.optim.SGD(model.parameters(), lr=0.5), []
    for rank in range(2):
        torch.manual_seed(rank)
        batches.append((torch.randn(16, 3, 32, 32), torch.randint(16, (16,))))
    images, labels = map(torch.cat, zip(*batches, strict=True))
    printed = re.findall(r"^step \d: loss (\S+)$", output, re.MULTILINE)
    assert len(printed) == 5, output
    for text in printed:
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(images), labels)).backward()
        optimizer.step()
        assert float(text) == pytest.approx(loss.item(), abs=6e-4)


def measures_right_results(output):
    assert "busbw" in output and "Wrong elements from densecoll: 0" in output, output


OUTPUTS = {
    "doctor": doctor_passes,
    "gather.py": gathers_over_shm,
    "train.py": trains_as_one_process_does,
    "bench": measures_right_results,
}


@pytest.mark.parametrize("command", tutorial_commands())
def test_the_tutorial_as_a_reader_follows_it(named_mpi, tmp_path, command):
    for name, code in tutorial_programs().items():
        (tmp_path / name).write_text(f"import torch; torch.manual_seed(0)\n{code}")
    # Here `python` forks. The `densecoll` command starts a Python of its own.
    python = shlex.join(forked_python(*SLOW_IMPORTS))
    (tmp_path / "python").write_text(f'#!/bin/sh\nexec {python} "$@"\n')
    (tmp_path / "python").chmod(0o755)
    folders = [tmp_path, Path(sys.executable).parent, named_mpi("mpich").mpirun.parent]
    words = shlex.split(command.replace("torchrun", "python -m torch.distributed.run"))
    path = os.pathsep.join(map(str, [*folders, os.environ["PATH"]]))
    (check,) = (check for word, check in OUTPUTS.items() if word in words)
    check(run(["env", *words], {"PATH": path, "PET_LOCAL_ADDR": "127.0.0.1"}, cwd=tmp_path).check())


def test_the_error_that_the_tutorial_suggests():
    program = tutorial_programs()["gather.py"].replace("randn(8,", "randn(8 - rank,")
    output = Plain().run(2, "-c", program).output
    assert len(re.findall("DistBackendError: .*rank 0 passed .*rank 1 passed", output)) == 2, output
