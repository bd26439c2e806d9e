"""Checks CUDA and NCCL."""

import warnings
from collections import Counter
from collections.abc import Iterator

import torch
import torch.distributed as dist

from collectives.doctor.report import Finding, problem


def findings(setting: str, built: bool) -> Iterator[Finding]:
    """`setting` is the setting `cuda`, and `built` whether the extension loads."""
    if absence := _absence():
        if setting == "auto":
            yield Finding("CUDA", absence)
        else:
            what = f"DENSECOLL_CUDA={setting} is for CUDA tensors, but {absence}."
            remedy = "Unset it, or run a CUDA build of torch where nvidia-smi shows a GPU."
            yield problem("CUDA", what, remedy)
    else:
        yield from _devices(built)
    yield _nccl(setting)


def can_test() -> bool:
    from collectives._extension import _C

    return not _absence() and _C.has_kernels(torch.device("cuda", 0))


def _absence() -> str | None:
    """Why there is no GPU to use, if there is none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")  # That is how torch tells of a driver that is too old.
        if torch.cuda.is_available():
            return None
    if torch.version.cuda is None:
        return "this torch is built without CUDA"
    causes = "".join(f" ({warning.message})" for warning in caught)
    return f"torch has CUDA {torch.version.cuda} and finds no GPU{causes}"


def _devices(built: bool) -> Iterator[Finding]:
    try:
        models = Counter(map(_model, range(torch.cuda.device_count())))
    except RuntimeError as error:
        yield problem("CUDA", error, "Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES.")
        return
    listed = ", ".join(f"{count} x {model}" for model, count in models.items())
    yield Finding("CUDA", f"{torch.version.cuda}, with {listed}")
    if built:
        from collectives._extension import check_kernels

        try:
            check_kernels(torch.device("cuda", 0))
        except dist.DistBackendError as error:
            yield problem("CUDA", error)


def _model(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    return f"{gpu.name} (sm_{gpu.major}{gpu.minor})"


def _nccl(setting: str) -> Finding:
    if dist.is_nccl_available():
        return Finding("NCCL", ".".join(map(str, torch.cuda.nccl.version())))
    if setting == "nccl":
        what = "DENSECOLL_CUDA=nccl cannot work, since this torch is built without NCCL."
        return problem("NCCL", what, "Unset it, or install a torch that has NCCL.")
    return Finding("NCCL", "this torch is built without NCCL")
