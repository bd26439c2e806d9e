"""On a rank of the mock GPU: what NCCL has been asked to do, and faults around it."""

import contextlib

import torch

from support import device

_EVENTS = ("Init", "Shrink", "Abort", "Destroy")


def take_calls():
    """The name and bytes of each call that has moved data since the last take."""
    return [call[:1] + call[3:4] for call in take_full_calls()]


def take_full_calls():
    return [call for call in device.mock.take_nccl_calls() if call.name not in _EVENTS]


def take_events():
    """What has happened to communicators since the last take."""
    return [call.name for call in device.mock.take_nccl_calls() if call.name in _EVENTS]


def aborts():
    """How many communicators this process has aborted."""
    return device.mock.counts()["ncclCommAbort"]


@contextlib.contextmanager
def out_of_memory():
    """Every allocation on the GPU fails. A new pool has none of the blocks that torch caches."""
    with torch.cuda.device(device.here()):
        pool = torch.cuda.MemPool()
        device.mock.set_full(True)
        try:
            with torch.cuda.use_mem_pool(pool):
                yield
        finally:
            device.mock.set_full(False)
            del pool
