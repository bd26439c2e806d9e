"""The parts of `make test-gpu`, which tests/on_gpu.sh starts after the build.

Its arguments are passed on to pytest. Every part runs, whatever becomes of the others.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch

from support import launch

GPUS = torch.cuda.device_count()
# A part keeps about four cores busy, and the ranks of a pool often wait for each other.
AT_ONCE = max(2, len(os.sched_getaffinity(0)) // 4)
BENCHMARK_SECONDS = 90  # What the tests must leave of the time.
CLEAN_UP_SECONDS = 10
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
DENSECOLL = [sys.executable, "-m", "collectives"]
KERNELS = "tests/collectives/test_kernels.py"
# Without torch's cache, each tensor is an allocation whose bounds a sanitizer or the mock knows.
UNCACHED = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}


@dataclass(frozen=True)
class Part:
    name: str
    command: list
    env: dict = field(default_factory=dict)
    launches_kernels: bool = True


def tests(name, *arguments, pool="none", marks="device", **options):
    """The tests on one pool, or with no pool the jobs and the tests in pytest's own process."""
    chosen = ["--device", "cuda", "--pools", pool, "-m", marks]
    return Part(name, [*PYTEST, *chosen, *arguments, *sys.argv[1:]], **options)


def on_pool(pool, words="", *arguments, name=None, marks="device and not models"):
    chosen = f"{pool} and ({words})" if words else pool
    return tests(name or pool, "-k", chosen, *arguments, pool=pool, marks=marks)


def pools():
    size = 3 if GPUS >= 3 else 2  # Ranks that share a GPU take turns on it, which is slow.
    yield on_pool(f"nccl-{size}")
    if launch.cuda_aware() or "--full" in sys.argv:
        yield on_pool(f"aware-{size}")
    else:
        print("== There is no CUDA-aware MPI here, so its pool is left out.")
    yield on_pool(f"staged-{size}")
    # The mock runs torch's operators through Python, which for DTensor's tests takes minutes.
    models = "test_training or narrow_wire or checkpoint.py or test_functional"
    yield on_pool("nccl-2", models if launch.MOCK_HOME else "", name="models", marks="models")
    yield on_pool("agreeing-2")

    # The other pools differ from those only in their size, or in what carries the bytes.
    few = ["--cases", "12"]
    if size < GPUS:
        words = "test_random_case and (test_any_layout or test_pairwise)"
        yield on_pool(f"nccl-{GPUS}", words, *few, name="all-gpus")
    with_mpi = ["staged_mpi-2"] if launch.installed() or "--full" in sys.argv else []
    for pool in (*with_mpi, "staged_gloo-2", "staged_cluster-3"):
        yield on_pool(pool, "not several_chunks and not every_dtype", *few)


def sanitizers():
    if launch.MOCK_HOME:
        print("== compute-sanitizer needs a real GPU. The mock makes its checks at every launch.")
        return
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    sanitizer = shutil.which("compute-sanitizer") or toolkit / "bin" / "compute-sanitizer"
    for tool in ("memcheck", "racecheck"):
        part = tests(tool, KERNELS, "-k", "channel_count or pack_and_unpack or into_any_layout")
        flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        yield Part(tool, [sanitizer, *flags, *part.command], UNCACHED)


def all_tests():
    """Those that tell the most come first, in case the time runs out."""
    yield tests("kernels", KERNELS, env=UNCACHED if launch.MOCK_HOME else {})
    yield tests("jobs", "--ignore", KERNELS, "-k", "not test_demo")
    yield from pools()
    yield tests("demo", "tests/tools/test_examples.py")
    yield Part("doctor", [*DENSECOLL, "doctor", "--timeout", "90"])
    yield from sanitizers()
    yield tests("sass", "tests/device/test_kernels_sass.py", marks="", launches_kernels=False)


def benchmarks():
    """On the mock they only have to run, so they are small."""
    small = ["-b", "64K", "-e", "64K", "-n", "2"] if launch.MOCK_HOME else []
    bench = [*DENSECOLL, "bench", "--device", "cuda"]
    collectives = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "--no-direct"]
    sizes = ["-b", "4K", "-e", "256M" if GPUS > 1 else "16M", "--stepfactor", "16", "-d", "half"]
    beside = ["-N", str(max(GPUS, 2)), "--compare", "nccl", "--layout", "contiguous,channels_last"]
    pack = ["pack", "-b", "256M", "-e", "256M", "-d", "half,float", "--channels", "3,64", "-c", "0"]
    yield Part("speed", [*bench, *collectives, *sizes, *beside, *small], {"DENSECOLL_CUDA": "nccl"})
    yield Part("pack", [*bench, *pack, *small])


def execute(part, seconds, env):
    """What has gone wrong, if anything, and the output."""
    if seconds <= 0:
        return "there was no time left to start it", ""
    if not shutil.which(part.command[0]):
        return f"{part.command[0]} was not found", ""
    with launch.Job(part.command, env) as job:
        try:
            status = job.process.wait(seconds)
        except subprocess.TimeoutExpired:
            job.process.send_signal(signal.SIGINT)  # pytest then ends its ranks, and reports.
            deadline = time.monotonic() + CLEAN_UP_SECONDS
            while job.process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.1)
            return "it ran out of time", job.output
        return f"it ended with status {status}" if status else None, job.output


def passes(part, deadline):
    began = time.monotonic()
    with tempfile.NamedTemporaryFile("r") as counts:
        env = {**part.env, "TEST_LAUNCHES": counts.name}
        failure, output = execute(part, deadline - CLEAN_UP_SECONDS - began, env)
        launches = sum(map(int, counts))
    if not failure and part.launches_kernels and not launches:
        failure = "it launched none of densecoll's kernels"
    if "Device not supported" in output:
        failure = "compute-sanitizer cannot run here, which says nothing about the kernels"
    verdict = f"FAILED, since {failure}" if failure else "passed"
    heading = f"== {part.name}: {verdict} ({time.monotonic() - began:.0f} s, {launches} launches)"
    print(f"{heading}\n{output}", end="", flush=True)
    return not failure


def main():
    # A shell's background job ignores SIGINT, and the parts would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    deadline = time.monotonic() + int(os.environ["SECONDS_LEFT"])
    together, alone = list(all_tests()), list(benchmarks())
    names = [part.name for part in together + alone]
    chosen = os.environ.get("PARTS", "").split() or names
    if unknown := set(chosen) - set(names):
        sys.exit(f"make test-gpu: PARTS has {', '.join(unknown)}, but the parts are {names}.")
    together, alone = ([p for p in parts if p.name in chosen] for parts in (together, alone))
    launch.share_fork_servers()
    with ThreadPoolExecutor(AT_ONCE) as threads:
        passed = list(threads.map(lambda p: passes(p, deadline - BENCHMARK_SECONDS), together))
    if alone and launch.MOCK_HOME:
        print("== The times below are the mock's, and say nothing of a GPU.")
    passed += [passes(part, deadline) for part in alone]
    if failed := [part.name for part, ok in zip(together + alone, passed, strict=True) if not ok]:
        sys.exit(f"make test-gpu: these failed: {' '.join(failed)}")
    print(f"make test-gpu: all {len(passed)} parts passed.")


if __name__ == "__main__":
    main()
