"""On a rank: the device under test, which is a real GPU or the lazy one of tests/lazy.

Data is made and checked on the CPU, so a test needs nothing of the device but copies.
"""

import contextlib
import ctypes
import functools
import importlib
import os
import sys
import types

import torch
import torch.distributed as dist

KIND = os.environ.get("TEST_DEVICE", "")  # "cuda", "lazy", or nothing.
lazy = None  # The module lazy_device.
nccls = []  # The stand-ins for NCCL, as they are made.


def here():
    """Not device 0 where there is a choice, so that code which forgets the device fails."""
    if KIND == "lazy":
        return torch.device("slothful", 1)
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
    return torch.device("cuda", (rank + 1) % torch.cuda.device_count())


def install():
    """Before the first group is made."""
    global lazy
    if KIND == "cuda" and torch.cuda.device_count() < int(os.environ.get("WORLD_SIZE", 0)):
        # NCCL lets ranks share a GPU if it takes them for different hosts.
        os.environ.update(
            NCCL_HOSTID=f"host-{os.getpid()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
        )
    if KIND != "lazy":
        return
    from collectives._extension import _C
    from collectives._transports import _nccl

    sys.path.append(os.environ["TEST_LAZY_FOLDER"])
    lazy = importlib.import_module("lazy_device")
    ctypes.CDLL(lazy.__file__, ctypes.RTLD_GLOBAL)  # So that it stands in front of MPI.
    torch.utils.rename_privateuse1_backend("slothful")  # torch has a "lazy" of its own.
    module = types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=int,
    )
    torch._register_device_module("slothful", module)
    _C.add_accelerator(here(), lazy.accelerator)
    dist.Backend.backend_capability["densecoll"].append("slothful")

    def create(members, device, options):
        gloo = dist.ProcessGroupGloo(
            members.store_for("nccl"), members.rank, members.size, members.timeout
        )
        nccls.append(lazy.StrictNccl(gloo, device))
        return nccls[-1]

    _nccl.is_available, _nccl.create = lambda: True, create
    _nccl.gpu_name = lambda device: str(os.getpid())


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class Twin:
    """A copy on the device of a CPU tensor's whole storage, made on the current stream."""

    def __init__(self, tensor):
        self._host = _bytes_of(tensor)
        self.memory = torch.empty(len(self._host) // 16 * 16 + 16, dtype=torch.uint8, device=here())
        self.upload()

    def upload(self):
        self.memory[: len(self._host)].copy_(self._host)

    def download(self):
        self._host.copy_(self.memory[: len(self._host)])

    def view_like(self, tensor):
        typed = self.memory.view(tensor.dtype)
        return typed.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class _DownloadingWork:
    def __init__(self, work, twins):
        self._work, self._twins = work, twins

    def wait(self, *timeout):
        try:
            self._work.wait(*timeout)
        finally:
            for twin in self._twins.values():
                twin.download()


def mirrored(collective):
    """The function, run on twins of its CPU tensors, which are then copied back."""

    @functools.wraps(collective)
    def call(*arguments, **options):
        twins = {}

        def mirror(argument):
            if isinstance(argument, list):
                return [mirror(item) for item in argument]
            if not isinstance(argument, torch.Tensor) or not argument.is_cpu:
                return argument
            storage = argument.untyped_storage()
            if argument.numel() and not storage.nbytes():  # Freed, and there to be refused.
                return argument
            if storage._cdata not in twins:
                twins[storage._cdata] = Twin(argument)
            return twins[storage._cdata].view_like(argument)

        work = None
        try:
            result = collective(*map(mirror, arguments), **options)
            work = result if isinstance(result, dist.Work) else None
            return _DownloadingWork(work, twins) if work and twins else result
        finally:
            for twin in () if work else twins.values():
                twin.download()

    return call


def on_twins(function):
    """mirrored(), in a pool that has a device. It is for what mirror_collectives() leaves out."""
    return mirrored(function) if KIND else function


def mirror_collectives():
    names = """all_gather all_gather_into_tensor all_gather_single all_reduce broadcast reduce
        reduce_scatter reduce_scatter_tensor reduce_scatter_single gather gather_single scatter
        all_to_all all_to_all_single"""
    for name in names.split():
        if hasattr(dist, name):
            setattr(dist, name, mirrored(getattr(dist, name)))
    from collectives._api import _calls, _direct
    from collectives._extension import _C

    for name in ("all_gather", "reduce_scatter", "all_reduce", "all_to_all"):
        setattr(_calls, f"{name}_into", mirrored(getattr(_calls, f"{name}_into")))
        setattr(_direct, name, mirrored(getattr(_C, f"{name}_directly")))


@contextlib.contextmanager
def on_stream(stream=None):
    """Unlike `with stream`, it leaves the current device alone."""
    stream = stream or torch.Stream(here())
    before, device = (
        torch.accelerator.current_stream(here()),
        torch.accelerator.current_device_index(),
    )
    torch.accelerator.set_stream(stream)
    torch.accelerator.set_device_index(device)
    try:
        yield stream
    finally:
        torch.accelerator.set_stream(before)
        torch.accelerator.set_device_index(device)


def produce_slowly(memory):
    """Has the current stream fill it again, after a while. The lazy device is always behind."""
    if KIND == "cuda":
        with torch.cuda.device(here()):
            saved = memory.clone()
            memory.zero_()
            torch.cuda._sleep(200_000_000)
            memory.copy_(saved)


@contextlib.contextmanager
def stalled():
    """The current stream stays busy at least until the `with` ends, or for seconds."""
    if KIND == "cuda":
        with torch.cuda.device(here()):
            torch.cuda._sleep(4_000_000_000)
        yield
        return
    with torch.accelerator.device_index(here().index):
        lazy.hold()
    try:
        yield
    finally:
        lazy.release_holds()


def captured(action):
    """A graph of the action, with a method replay()."""
    with torch.accelerator.device_index(here().index):
        if KIND == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                action()
            return graph
        lazy.begin_capture()
        try:
            action()
        finally:
            graph = lazy.end_capture()
        return graph


def added_memory(action):
    """The most device memory that the action allocates."""
    if KIND == "lazy":
        lazy.take_peak()
        action()
        return lazy.take_peak()
    torch.cuda.reset_peak_memory_stats(here())
    before = torch.cuda.memory_allocated(here())
    action()
    return torch.cuda.max_memory_allocated(here()) - before


@contextlib.contextmanager
def expandable_segments(on):
    """For the tensors that are made inside."""

    def switch(on):
        if KIND == "lazy":
            return lazy.set_expandable_segments(on)
        torch.cuda.empty_cache()
        return torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{on}")

    switch(on)
    try:
        yield
    finally:
        switch(False)


@contextlib.contextmanager
def sparse_tensors():
    """Lets the lazy device hold sparse tensors, and copy them to and from the CPU."""
    if KIND != "lazy":
        yield
        return
    aten, on_cpu = torch.ops.aten, torch._C.DispatchKey.SparseCPU

    def moved(tensor, device, **_):
        shape = tensor.sparse_dim(), tensor.dense_dim(), tensor.shape
        parts = (part.contiguous().to(device) for part in (tensor._indices(), tensor._values()))
        make = aten._sparse_coo_tensor_with_dims_and_tensors.default._op_dk
        kept = {"dtype": tensor.dtype, "layout": tensor.layout}
        return make(
            on_cpu, *shape, *parts, device=device, is_coalesced=tensor.is_coalesced(), **kept
        )

    def copy(tensor, source, non_blocking=False):
        tensor.data = moved(source, tensor.device)
        return tensor

    with (
        torch.accelerator.device_index(here().index),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        names = "indices values _indices _values _nnz sparse_dim dense_dim is_coalesced"
        for name in names.split():
            method = functools.partial(getattr(aten, name).default._op_dk, on_cpu)
            library.impl(name, method, "SparsePrivateUse1")
        library.impl("_to_copy", moved, "SparsePrivateUse1")
        # torch resizes only the empty parts of a new tensor, which it then replaces.
        library.impl("resize_", lambda tensor, *_, **__: tensor, "PrivateUse1")
        library.impl("copy_", copy, "SparsePrivateUse1")
        yield
