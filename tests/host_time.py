"""The host's time for a call on contiguous CUDA tensors, as a ratio to torch's NCCL backend.

    tests/mockgpu/run .venv-cuda/bin/torchrun --nproc-per-node 2 tests/host_time.py

On the mock, NCCL's calls do nothing, so the times are those of Python, torch and densecoll, and of
the mock's streams and events. They say nothing of a GPU's speed.
"""

import contextlib
import functools
import os
import statistics
import time

import torch
import torch.distributed as dist

CALLS, ROUNDS = 100, 41


def forms(rank, size):
    part, other = torch.ones(2, 1024, device="cuda")
    whole, wholes = torch.ones(2, size * 1024, device="cuda")

    def ring(group, async_op):
        sides = (dist.isend, part, rank + 1), (dist.irecv, other, rank - 1)
        batch = [dist.P2POp(call, tensor, peer % size, group) for call, tensor, peer in sides]
        return dist.batch_isend_irecv(batch)[-1]

    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    return {
        "all_reduce": functools.partial(dist.all_reduce, part),
        "broadcast": functools.partial(dist.broadcast, part, 0),
        "reduce": functools.partial(dist.reduce, part, 0),
        "flat all_gather": functools.partial(gather, whole, part),
        "flat reduce_scatter": functools.partial(scatter, part, whole),
        "all_to_all_single": functools.partial(dist.all_to_all_single, whole, wholes),
        "batch_isend_irecv": ring,
    }


def microseconds(call, group, async_op):
    """Counts only this thread's time on a core, which it may share with a peer or a watchdog."""
    began = time.thread_time()
    for _ in range(CALLS):
        if work := call(group=group, async_op=async_op):
            work.wait()
    spent = time.thread_time() - began
    torch.cuda.synchronize()
    return 1e6 * spent / CALLS


def main():
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", device_id=gpu)
    groups = dist.group.WORLD, dist.new_group(backend="densecoll")
    rank = dist.get_rank()
    for group in groups:
        dist.all_reduce(torch.ones(1, device=gpu), group=group)
    torch.cuda.synchronize()
    idle_nccl = contextlib.nullcontext
    if "MOCKGPU_HOME" in os.environ:
        from mockgpu import skipping_nccl as idle_nccl
    with idle_nccl():
        for name, call in forms(rank, dist.get_world_size()).items():
            for async_op in (False, True):
                rounds = [[microseconds(call, g, async_op) for g in groups] for _ in range(ROUNDS)]
                stock, ours = map(statistics.median, zip(*rounds, strict=True))
                ratio = statistics.median(ours / stock for stock, ours in rounds)
                if rank == 0:
                    label = name + ", async" * async_op
                    print(f"{label:28}{stock:7.1f} us{ours:7.1f} us{ratio:6.2f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
