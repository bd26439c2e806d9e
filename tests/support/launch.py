"""Finds the MPIs, and runs jobs under them or as plain processes."""

import atexit
import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

from support.ports import free_port

TESTS = Path(__file__).resolve().parent.parent
ROOT = TESTS.parent
# Ranks import test modules by name, so each folder of tests is on their path. No such folder may
# have an __init__.py: tests/torch and tests/collectives would then hide the real packages.
FOLDERS = [TESTS, *sorted({file.parent for file in TESTS.glob("*/test_*.py")})]
MOCK_HOME = os.environ.get("MOCKGPU_HOME")  # Where tests/mockgpu/run has built the mock GPU.
PYTHONPATH = os.pathsep.join(map(str, FOLDERS + [f"{MOCK_HOME}/python"] * bool(MOCK_HOME)))
NAMES = ("mpich", "mvapich", "openmpi")
# What a pool or a job that trains would take seconds to import.
SLOW_IMPORTS = ("torch._dynamo", "torch.distributed.tensor")
CUDA_MVAPICH = ROOT / ".mpi" / "mvapich-cuda" / "bin" / "mpirun"  # It needs a GPU, or the mock.
_MARK, _BROKER = "TEST_JOB_ID", "TEST_FORK_BROKER"


@dataclass(frozen=True)
class Mpi:
    name: str
    mpirun: Path

    @property
    def env(self):
        return {"DENSECOLL_CPU": "mpi"}

    def command(self, size):
        crowded = ["--oversubscribe", "--bind-to", "none"] if self.name == "openmpi" else []
        return [self.mpirun, *crowded, "-n", str(size)]

    @property
    def library(self):
        names = {"mpich": ("libmpi.so.12", "libmpich.so.12"), "mvapich": ("libmpi.so.0",)}
        prefix = self.mpirun.resolve().parent.parent
        folders = [prefix / "lib", prefix / "lib64", *prefix.glob("lib/*-linux-gnu")]
        files = (f / name for f in folders for name in names.get(self.name, ("libmpi.so.40",)))
        return next(file for file in files if file.exists())

    def run(self, size, *arguments, env=None, timeout=90, fresh=False, preload=()):
        """Runs `python *arguments` on each rank, over this transport unless `env` names another.

        The ranks are forked_python(*preload), unless they must be `fresh`.
        """
        env = {**self.env, **(env or {})}
        python = [sys.executable] if fresh else forked_python(*preload)
        return run([*self.command(size), *python, *arguments], env, timeout)


@dataclass(frozen=True)
class Plain:
    """Starts ranks as plain processes, which meet through torch's own variables."""

    name: str = "auto"  # The transport.
    prefixes: tuple = ()  # For each rank, a command to run it under.

    @property
    def env(self):
        return {"DENSECOLL_CPU": self.name}

    def command(self, size):
        prefixes = [*self.prefixes, *[()] * (size - len(self.prefixes))]
        return [*_script("start.py"), json.dumps(prefixes)]

    run = Mpi.run


def _script(name):
    return [sys.executable, "-I", "-S", str(TESTS / "support" / name)]


def forked_python(*modules):
    """A command like `python` that starts at once, with torch and these modules imported.

    See fork_server.py. A test of importing, of a rank's ancestors, or of a namespace of process
    ids needs sys.executable.
    """
    # A real driver does not survive a fork, and an import may have started it.
    if os.environ.get("TEST_FRESH_RANKS") or (os.environ.get("TEST_DEVICE") and not MOCK_HOME):
        return [sys.executable]
    imports = ["torch", "pytest", "hypothesis.strategies", *modules]
    return [*_script("fork_client.py"), share_fork_servers(), ",".join(imports)]


def share_fork_servers():
    """The address of a broker, which this process starts unless an ancestor has."""
    if _BROKER not in os.environ:
        stack = contextlib.ExitStack()
        atexit.register(stack.close)
        address = stack.enter_context(tempfile.TemporaryDirectory()) + "/fork_broker"
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen()
            command = [*_script("fork_broker.py"), str(listener.fileno())]
            stack.enter_context(Job(command, keep=[listener.fileno()]))
        os.environ[_BROKER] = address
    return os.environ[_BROKER]


def torchrun(size, python=None):
    """Python's arguments, to be followed by those of each worker's Python."""
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", f"--nproc-per-node={size}"]
    return ["-m", "torch.distributed.run", *where, "--no-python", *(python or forked_python())]


def _identify(mpirun):
    def output(program, *arguments):
        result = subprocess.run([program, *arguments], capture_output=True, text=True)
        return result.stdout

    if "HYDRA" not in (version := output(mpirun, "--version")):
        return "openmpi" if "Open" in version else None
    describer = mpirun.with_name("mpichversion")
    return "mvapich" if describer.exists() and "MVAPICH" in output(describer) else "mpich"


@functools.cache
def installed():
    """By name: the MPIs of this environment, of `make mpis`, and of the PATH."""
    on_path = shutil.which("mpirun")
    candidates = [Path(sys.executable).with_name("mpirun"), *sorted(ROOT.glob(".mpi/*/bin/mpirun"))]
    found = {}
    for mpirun in [*candidates, *([Path(on_path)] if on_path else [])]:
        if mpirun != CUDA_MVAPICH and mpirun.exists() and (name := _identify(mpirun)):
            found.setdefault(name, Mpi(name, mpirun))
    return found


@functools.cache
def cuda_aware():
    """An MPI that takes device pointers, or None."""
    if CUDA_MVAPICH.exists():
        return Mpi("mvapich", CUDA_MVAPICH)
    asks = ["-c", "from support import programs; programs.asks_mpi_about_cuda({})"]
    found = installed().values()
    return next((mpi for mpi in found if "(True," in mpi.run(1, *asks, fresh=True).output), None)


def environment(extra=None):
    inherited = (
        "DENSECOLL_",
        "_DENSECOLL_",
        "TEST_DEVICE",
        "SLURM_",
        "PMI_",
        "MASTER_",
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "PYTHONDONTWRITEBYTECODE",  # Every rank would compile what it imports.
    )
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(inherited)},
        "PYTHONPATH": PYTHONPATH,
        "OMP_NUM_THREADS": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        # Jobs share the cores, so a rank that waits in MPI must not spin through its time slice.
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        # Shared memory and loopback only.
        "GLOO_SOCKET_IFNAME": "lo",
        "HYDRA_IFACE": "lo",
        "FI_TCP_IFACE": "lo",
        "FI_SOCKETS_IFACE": "lo",
        "UCX_TLS": "self,sm,cuda_copy,cuda_ipc",
        "UCX_WARN_INVALID_CONFIG": "n",  # UCX has the last two only on a GPU machine.
        "OMPI_MCA_btl": "^tcp",
        **(extra or {}),
    }


class Job:
    """A command and all that it starts. Leaving the `with` ends every one of those processes."""

    def __init__(self, command, env=None, cwd=None, keep=()):
        self._mark = uuid.uuid4().hex
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            command,
            env=environment({**(env or {}), _MARK: self._mark}),
            cwd=cwd,
            pass_fds=keep,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def output(self):
        self._log.seek(0)
        return self._log.read()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        # Ranks have sessions of their own and can outlive mpirun, so they are found by the mark.
        for environ in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if f"{_MARK}={self._mark}".encode() in environ.read_bytes():
                    os.kill(int(environ.parent.name), signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        self._log.close()


@dataclass(frozen=True)
class Ended:
    status: int
    output: str

    def check(self):
        assert self.status == 0, self.output
        return self.output


def run(command, env=None, timeout=90, cwd=None):
    with Job(command, env, cwd) as job:
        try:
            return Ended(job.process.wait(timeout), job.output)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s:\n{job.output}") from None


def job(function, *arguments):
    """Python's arguments for a process that calls a module-level function."""
    # Collecting among the objects of torch's import would take a third of a short job's time.
    imports = (
        f"import gc; gc.disable(); import {function.__module__} as m; gc.freeze(); gc.enable()"
    )
    return ["-c", f"{imports}; m.{function.__name__}(*{arguments!r})"]
