"""Trains with FSDP2 in half precision: mpirun -n 2 python examples/fsdp.py

Parameters and gradients travel as bfloat16, and the optimizer updates float32 shards.
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

dist.init_process_group(backend="densecoll")
rank, size = dist.get_rank(), dist.get_world_size()
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)

torch.manual_seed(0)
blocks = [nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU()) for _ in range(3)]
model = nn.Sequential(*blocks, nn.Linear(64, 10, bias=False)).to(device)
inputs = torch.randn(size, 16, 64).to(device)  # A batch for each rank.
labels = torch.randint(10, (size, 16)).to(device)
alone = copy.deepcopy(model)  # In one process and in float32, to compare with.

mesh = init_device_mesh(device.type, (size,))
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
for module in (*blocks, model):
    fully_shard(module, mesh=mesh, mp_policy=policy)
optimizers = [torch.optim.SGD(each.parameters(), lr=0.2) for each in (model, alone)]

for step in range(5):
    loss = nn.functional.cross_entropy(model(inputs[rank]).float(), labels[rank])
    want = nn.functional.cross_entropy(alone(inputs.flatten(0, 1)), labels.flatten())
    torch.autograd.backward([loss, want])
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    average = loss.detach()
    dist.all_reduce(average, dist.ReduceOp.AVG)
    if rank == 0:
        print(f"step {step}: loss {average:.5f}, in one process {want:.5f}", flush=True)

dist.destroy_process_group()
