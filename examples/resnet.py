"""Runs a pretrained ResNet-50, unchanged, on one large image whose rows the ranks share.

pip install transformers
mpirun -n 2 python examples/resnet.py --check
"""

import argparse
import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_module, distribute_tensor
from transformers import AutoModelForImageClassification

from collectives import dtensor

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="microsoft/resnet-50", help="or a folder")
parser.add_argument("--size", type=int, default=1024, help="the image's height and width")
parser.add_argument("--check", action="store_true", help="rank 0 then runs the whole image alone")
arguments = parser.parse_args()


def whole(x: Tensor) -> Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x


def step(model: nn.Module, image: Tensor) -> tuple[Tensor, Tensor]:
    """Forward and backward. Returns the loss, and all parameters' gradients."""
    scores = whole(model(image).logits)
    loss = F.cross_entropy(scores, torch.zeros(1, dtype=torch.int64, device=scores.device))
    loss.backward()
    gradients = [whole(p.grad).flatten() for p in model.parameters() if p.grad is not None]
    return loss.detach(), torch.cat(gradients)


dist.init_process_group(backend="densecoll")
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
mesh = init_device_mesh(device.type, (dist.get_world_size(),))

model = AutoModelForImageClassification.from_pretrained(arguments.model).train()
model.to(device, memory_format=torch.channels_last)
alone = copy.deepcopy(model) if arguments.check and dist.get_rank() == 0 else None

torch.manual_seed(0)  # Smooth noise stands in for a photograph.
image = F.interpolate(torch.randn(1, 3, 32, 32), arguments.size, mode="bicubic")
image = image.to(device, memory_format=torch.channels_last)

# These three lines are all that sharding takes.
distribute_module(model, mesh)
rows = distribute_tensor(image, mesh, [Shard(2)])
with dtensor.enable():
    loss, gradients = step(model, rows)

if dist.get_rank() == 0:
    print(f"Rank 0 has {rows.to_local().size(2)} of {arguments.size} rows. The loss is {loss:.5f}.")
if alone is not None:
    want, wanted = step(alone, image)
    error = (gradients - wanted).norm() / wanted.norm()
    print(
        f"In one process it is {want:.5f}, and the gradients differ by {error:.1e} of their norm."
    )
dist.destroy_process_group()
