"""On a rank: groups and tensors for the tests of streams."""

import contextlib

import torch
import torch.distributed as dist

from collectives import Options
from support import device
from support.device import Twin


def small_group(workspace="4K", **options):
    """A new group, whose lanes hold 2 KiB, and which has chosen its route."""
    settings = Options(workspace=workspace, cuda_workspace=workspace, **options)
    group = dist.new_group(pg_options=settings)
    dist.all_reduce(torch.ones(1), group=group)
    return group


class Operand:
    """A transposed tensor, which the current stream is slow to produce. A gap forces packing."""

    def __init__(self, values, gap=1):
        rows, columns = values.shape
        self._host = torch.zeros(columns, rows + gap)[:, :rows].t().copy_(values)
        self._twin = Twin(self._host)
        device.produce_slowly(self._twin.memory)
        self.tensor = self._twin.view_like(self._host)

    def read(self):
        self._twin.download()
        return self._host

    def write(self, values):
        self._host.copy_(values)
        self._twin.upload()


def backend_of(group):
    return group._get_backend(device.here())


def synchronize():
    """Waits for the current stream."""
    torch.accelerator.current_stream(device.here()).synchronize()


@contextlib.contextmanager
def on_a_stalled_stream():
    """For a call that fails, and so leaves kernels behind. It waits for the GPU at both ends."""
    with torch.cuda.device(device.here()):
        torch.cuda.synchronize()
    with device.on_stream(), device.stalled():
        yield
    with torch.cuda.device(device.here()):
        torch.cuda.synchronize()
