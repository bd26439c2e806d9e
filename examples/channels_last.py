"""Gathers and averages channels-last fp16 tensors: mpirun -n 2 python examples/channels_last.py"""

import torch
import torch.distributed as dist

dist.init_process_group(backend="densecoll")
rank, size = dist.get_rank(), dist.get_world_size()


def activations(of_rank: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(of_rank)
    values = torch.randn(8, 64, 56, 56, generator=generator)
    return values.half().to(memory_format=torch.channels_last)


def report(what: str, got: torch.Tensor, want: torch.Tensor) -> None:
    wrong = (got != want).sum()
    dist.all_reduce(wrong)
    if rank == 0:
        print(f"{what}: {int(wrong)} wrong of {size * got.numel():,} elements", flush=True)
    if wrong:
        raise SystemExit(1)


everyones = torch.stack([activations(r) for r in range(size)])

x = activations(rank)
parts = [torch.empty_like(x) for _ in range(size)]
dist.all_gather(parts, x)
report("all_gather, channels-last fp16", torch.stack(parts), everyones)

# Ranks need not use the same layout, and fp16 is summed in fp32.
x = x.contiguous() if rank % 2 else x
dist.all_reduce(x, dist.ReduceOp.AVG)
total = sum(everyones.float().unbind(), torch.zeros(()))
report("all_reduce AVG, a layout per rank", x, (total / size).half())

dist.destroy_process_group()
