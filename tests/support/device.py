"""On a rank: the GPU under test, which is a real one or the mock of tests/mockgpu.

Data is made and checked on the CPU, so a test needs nothing of the device but copies.
"""

import contextlib
import functools
import importlib
import os

import torch
import torch.distributed as dist

KIND = os.environ.get("TEST_DEVICE", "")  # "cuda", or nothing.
IS_MOCK = bool(KIND) and "MOCKGPU_HOME" in os.environ
mock = importlib.import_module("mockgpu") if IS_MOCK else None


def _from_launcher(*names):
    return next((int(os.environ[name]) for name in names if name in os.environ), None)


def here():
    """Not device 0 where there is a choice, so that code which forgets the device fails."""
    rank = _from_launcher("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
    if rank is None:
        rank = dist.get_rank() if dist.is_initialized() else 0
    return torch.device("cuda", (rank + 1) % torch.cuda.device_count())


def install():
    """Before the first group is made. It leaves the current device at 0."""
    size = _from_launcher("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE") or 1
    if KIND and torch.cuda.device_count() < size:
        # NCCL lets ranks share a GPU if it takes them for different hosts.
        os.environ.update(
            NCCL_HOSTID=f"host-{os.getpid()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
        )
    if mock:
        mock.allow_contexts(here().index)
        mock.watch_mpi()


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

    _calls.run = mirrored(_calls.run)
    for name in ("all_gather", "reduce_scatter", "all_reduce", "all_to_all"):
        setattr(_direct, name, mirrored(getattr(_C, f"{name}_directly")))


@contextlib.contextmanager
def on_stream(stream=None):
    """Unlike `with stream`, it leaves the current device alone."""

    def switch_to(stream):
        with torch.cuda.device(here()):
            torch.accelerator.set_stream(stream)

    with torch.cuda.device(here()):
        before, stream = torch.accelerator.current_stream(), stream or torch.Stream(here())
    switch_to(stream)
    try:
        yield stream
    finally:
        switch_to(before)


def produce_slowly(memory):
    """Has the current stream fill it again, after a while. The host does not wait."""
    with torch.cuda.device(here()):
        saved = memory.clone()
        memory.zero_()
        if not mock:  # The mock sees a missing wait however soon the stream ends.
            torch.cuda._sleep(200_000_000)
        memory.copy_(saved)


@contextlib.contextmanager
def stalled():
    """The current stream stays busy at least until the `with` ends, or on a GPU for seconds."""
    with torch.cuda.device(here()):
        mock.hold() if mock else torch.cuda._sleep(4_000_000_000)
    try:
        yield
    finally:
        if mock:
            mock.release_holds()


def captured(action):
    """A graph of the action. Unlike torch.cuda.graph, it does not first wait for the device."""
    with torch.cuda.device(here()), on_stream():
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            action()
        finally:
            graph.capture_end()
    return graph


def added_memory(action):
    """The most device memory that the action allocates."""
    torch.cuda.reset_peak_memory_stats(here())
    before = torch.cuda.memory_allocated(here())
    action()
    return torch.cuda.max_memory_allocated(here()) - before


@contextlib.contextmanager
def expandable_segments(on):
    """For the tensors that are made inside."""

    def switch(on):
        with torch.cuda.device(here()):
            torch.cuda.empty_cache()
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{on}")

    switch(on)
    try:
        yield
    finally:
        switch(False)
