"""Trains a channels-last conv net as a 1F1B pipeline: mpirun -n 2 python examples/pipeline.py

Each rank holds one stage. Activations and their gradients cross as they are, with no contiguous().
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

dist.init_process_group(backend="densecoll")
rank, size = dist.get_rank(), dist.get_world_size()
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)

torch.manual_seed(0)
stages = [nn.Sequential(nn.Conv2d(16 if s else 3, 16, 3, 1, 1), nn.GELU()) for s in range(size)]
stages[-1].extend([nn.Flatten(), nn.Linear(16 * 15 * 15, 10)])
model = nn.Sequential(*stages).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
images = torch.randn(8 * size, 3, 15, 15).to(device, memory_format=torch.channels_last)
labels = torch.randint(10, (8 * size,)).to(device)

alone = copy.deepcopy(model)  # The whole model in one process, to compare with.
optimizer = torch.optim.SGD([*stages[rank].parameters(), *alone.parameters()], lr=0.1)
stage = PipelineStage(stages[rank], rank, size, device)
schedule = Schedule1F1B(stage, n_microbatches=2 * size, loss_fn=nn.functional.cross_entropy)

for step in range(5):
    optimizer.zero_grad()
    losses: list[torch.Tensor] = []
    schedule.step(*([images] if stage.is_first else []), target=labels, losses=losses)
    if stage.is_last:
        want = nn.functional.cross_entropy(alone(images), labels)
        want.backward()
        loss = torch.stack(losses).mean()
        print(f"step {step}: loss {loss:.5f}, in one process {want:.5f}", flush=True)
    optimizer.step()

dist.destroy_process_group()
