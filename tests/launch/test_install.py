"""Installing, and living with an installed copy."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

import collectives
from support import launch, programs
from support.launch import ROOT, job

USE = (
    "import torch.distributed as dist; print('imported');"
    "dist.init_process_group('densecoll', store=dist.HashStore(), rank=0, world_size=1)"
)


def test_changed_torch_says_how_to_rebuild(tmp_path):
    package = Path(collectives.__file__).parent
    shutil.copytree(package, tmp_path / "collectives")
    for module in package.parent.glob("_densecoll_*.py"):
        shutil.copy(module, tmp_path)
    (tmp_path / "collectives" / "_built_for.txt").write_text("2.0.1\n")
    output = launch.run([sys.executable, "-c", USE], cwd=tmp_path).output
    assert "imported" in output
    assert f"built for torch 2.0.1, but torch {torch.__version__} is installed" in output
    assert "--no-cache-dir --force-reinstall --no-deps" in output


def test_users_own_collectives_py_does_not_break_torch(tmp_path):
    (tmp_path / "collectives.py").write_text("raise SystemExit('the wrong module ran')")
    output = launch.run([sys.executable, "-c", USE], cwd=tmp_path).output
    assert "imported" in output and "collectives.py hides the package" in output


def test_importing_the_package_registers_without_autoload(any_mpi):
    env = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    any_mpi.run(1, "-c", f"import collectives; {USE}", env=env, fresh=True).check()


def test_pip_install_from_git_builds_against_the_torch_that_is_there(request, any_mpi, tmp_path):
    if not request.config.getoption("--full"):
        pytest.skip("installing needs a package index and a minute or two: pass --full")
    source, environment = tmp_path / "source", tmp_path / "environment"
    subprocess.run(["git", "clone", "-q", ROOT, source], check=True)
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    python = environment / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    (packages / "torch.pth").write_text(str(Path(torch.__file__).parent.parent))

    # That folder may hold this checkout's install as well, hence the reinstall.
    install = [python, "-m", "pip", "install", "--upgrade", f"git+file://{source}"]
    unoptimised = {"CMAKE_ARGS": "-DCMAKE_CXX_FLAGS_RELEASE=-O0"}  # Takes half the time.
    launch.run(install, unoptimised, timeout=900).check()
    shutil.rmtree(source)
    assert not (packages / "torch").exists()
    assert (packages / "collectives" / "_built_for.txt").read_text().strip() == torch.__version__
    launch.run([*any_mpi.command(2), python, *job(programs.plain)], cwd=tmp_path).check()
    launch.run([environment / "bin" / "densecoll", "bench", "pack", "-e", "4K"]).check()
