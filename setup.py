"""Builds the extension with CMake and ninja, against the torch that will import it."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
OLDEST, NEWEST = (2, 11), (2, 15)
SUPPORTED = f"torch>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"
FIND_TORCH = "import importlib.util as u; s = u.find_spec('torch'); print(s and s.origin or '')"


def find_torch() -> Path | None:
    """The folder of the torch package, without importing it."""
    spec = importlib.util.find_spec("torch")
    if spec and spec.origin:
        return Path(spec.origin).parent
    # pip hides the target environment through PYTHONPATH and PYTHONNOUSERSITE, which -E ignores.
    origin = subprocess.check_output([sys.executable, "-E", "-c", FIND_TORCH], text=True).strip()
    if origin:
        return Path(origin).parent
    if re.search(r"build-env-|[/\\]builds-v\d+[/\\]", sys.prefix):
        sys.exit(
            "densecoll must be built against the torch that will import it, and this installer's "
            "build environment hides that. Install torch, setuptools, cmake and ninja, then "
            "install densecoll with --no-build-isolation."
        )
    return None


def version_of(torch: Path) -> str:
    match = re.search(
        r"__version__ = ['\"]((\d+)\.(\d+)[^'\"+]*)", (torch / "version.py").read_text()
    )
    if not match or not OLDEST <= (int(match[2]), int(match[3])) <= NEWEST:
        sys.exit(
            f"densecoll needs {SUPPORTED}, but {torch} has {match[1] if match else 'another'}."
        )
    return match[1]


def tool(name: str) -> str:
    search = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    return shutil.which(name, path=search) or sys.exit(
        f"densecoll needs {name}: pip install {name}"
    )


class CMakeBuild(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        if not TORCH:
            sys.exit(f"densecoll needs torch to build against: pip install '{SUPPORTED}'")
        build = ROOT / "build" / f"{sys.implementation.cache_tag}-torch{version_of(TORCH)}"
        cache = build / "CMakeCache.txt"
        cache.unlink(missing_ok=True)  # It names tools in a build environment that is gone.
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_MAKE_PROGRAM": tool("ninja"),
            "Python_EXECUTABLE": sys.executable,
            "TORCH_ROOT": TORCH,
        }
        if not (TORCH / "include" / "pybind11").exists():
            import pybind11

            settings["PYBIND11_INCLUDE"] = pybind11.get_include()
        cmake = tool("cmake")
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        defines += os.environ.get("CMAKE_ARGS", "").split()
        package = Path(self.get_ext_fullpath("collectives._C")).resolve().parent
        subprocess.check_call([cmake, "-G", "Ninja", "-S", ROOT, "-B", build, *defines])
        subprocess.check_call([cmake, "--build", build])
        subprocess.check_call([cmake, "--install", build, "--prefix", package])


TORCH = find_torch()
setup(
    ext_modules=[Extension("collectives._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    # With no torch to be found, pip fetches one for the build and runs this file again. The pin
    # then installs that same version. Otherwise the pin is already met, and nothing is replaced.
    setup_requires=[] if TORCH else [SUPPORTED],
    install_requires=[f"torch=={version_of(TORCH)}" if TORCH else SUPPORTED],
)
