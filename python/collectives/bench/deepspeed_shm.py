"""`--compare deepspeed`: the operator behind DeepSpeed's inference_all_reduce on CPUs.

The operator is called directly. DeepSpeed's Python wrapper would hand some cases to the process
group without a word, and the row would then time densecoll.
"""

import functools
import importlib.util
import math
import os
import platform
import shutil
import sys
import uuid
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from collectives._harness.operations import Case, Run
from collectives.bench import job
from collectives.bench.arguments import Plan

# The x86 extension that the kernel of each dtype needs. Other dtypes are returned unreduced.
_NEEDS = {torch.float32: "avx2", torch.float16: "avx512bw", torch.bfloat16: "avx512bw"}
_SEGMENTS = Path("/dev/shm")
_SEGMENT_BYTES = 67 << 20  # For each rank.


@functools.cache
def _processor_has(extension: str) -> bool:
    return platform.machine() != "x86_64" or extension in Path("/proc/cpuinfo").read_text().split()


def omission(case: Case) -> str | None:
    if case.collective != "all_reduce" or case.op not in ("sum", "avg"):
        return "its operator is an all_reduce that sums, so use all_reduce with -o sum or avg"
    if case.dtype not in _NEEDS:
        return "its operator sums only floats, so use -d float32, bfloat16 or float16"
    if not _processor_has(needed := _NEEDS[case.dtype]):
        if case.dtype == torch.float32:
            return f"its kernels need a processor with {needed}"
        return f"its half types need a processor with {needed}, so use -d float32 on this one"
    if math.prod(case.shape) * case.dtype.itemsize >= 1 << 31:
        return "its operator counts bytes in an int, so use sizes under 2G"
    return None


def _load() -> Any:
    """DeepSpeed's extension module, which DeepSpeed compiles on first use and then keeps."""
    if not importlib.util.find_spec("deepspeed"):
        raise OSError("needs: pip install deepspeed")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    try:
        # ninja is taken from the PATH, and one version of it rebuilds what another has built.
        with mock.patch.dict(os.environ, PATH=path, DS_ACCELERATOR="cpu"):
            builders = importlib.import_module("deepspeed.ops.op_builder.cpu")
            module = builders.ShareMemCommBuilder().load(verbose=False)
    except Exception as error:
        cause = str(error).partition("\n")[0][:200]
        raise OSError(
            f"cannot load deepspeed_shm_comm ({type(error).__name__}: {cause}). It needs ninja and "
            "a C++ compiler with OpenMP, and ds_report checks the installation"
        ) from error
    # Only the releases that probe the processor promise that float32 runs without AVX-512.
    if not hasattr(module, "vector_kernel_level") and not _processor_has("avx512bw"):
        raise OSError("needs avx512bw with this DeepSpeed. For float32, pip install -U deepspeed")
    if shutil.disk_usage(_SEGMENTS).free < (needed := dist.get_world_size() * _SEGMENT_BYTES):
        raise OSError(f"needs {needed >> 20} MiB free in {_SEGMENTS}. In Docker, raise --shm-size")
    return module


def start(plan: Plan, device: torch.device) -> dict[str, str]:
    if len(job.hosts()) > 1:
        raise job.Refused("needs all ranks on one host")
    module = job.on_all_ranks(_load)
    # DeepSpeed names its segments after MASTER_ADDR and MASTER_PORT, opens no connection to them,
    # and never removes the files. A name that a former job had used would map that job's segments.
    name, size = job.from_all(uuid.uuid4().hex)[0], dist.get_world_size()
    variables = {"LOCAL_SIZE": str(size), "MASTER_ADDR": "densecoll", "MASTER_PORT": name}
    try:
        with mock.patch.dict(os.environ, variables):
            module.initialize(size, dist.get_rank())
        dist.barrier()
    finally:
        for segment in _SEGMENTS.glob(f"deepspeed_*_{name}_*"):
            segment.unlink(missing_ok=True)
    return {"deepspeed": str(sys.modules["deepspeed"].__version__)}


def bind(case: Case, output: torch.Tensor, input: torch.Tensor, group: None) -> Run:
    return functools.partial(torch.ops.deepspeed.inference_all_reduce_.default, output)
