"""Trains a transformer with FSDP2 and context parallelism.

    mpirun -n 2 python examples/context_parallel.py [--strategy ulysses] [--bfloat16]

FSDP2 shards the parameters over all ranks, and each rank has a part of every sequence. Only
attention needs the other parts, so the rest of the model works on plain tensors. With
--replicas 2, half of the ranks take each half of the batch.
"""

import argparse
import copy
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

import collectives.dtensor
import collectives.fsdp

VOCABULARY, WIDTH, HEADS, KEY_HEADS, LENGTH = 50, 32, 4, 2, 45
FEATURES = WIDTH // HEADS

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.key, self.value = (nn.Linear(WIDTH, KEY_HEADS * FEATURES) for _ in range(2))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            project(normed).unflatten(2, (-1, FEATURES)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        x = x + self.out(attention(query, key, value).transpose(1, 2).flatten(2))
        result: Tensor = x + self.down(F.gelu(self.up(self.mlp_norm(x))))
        return result


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, text: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """The summed loss of predicting the tokens that follow these positions."""
        x = self.tokens(text[:, positions]) + self.positions(positions)
        for block in self.blocks:
            x = block(x, attention)
        scores, following = self.head(x).float(), text[:, positions + 1]
        return F.cross_entropy(scores.flatten(0, 1), following.flatten(), reduction="sum")


def whole_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def sharded_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    def sharded(x: Tensor) -> DTensor:
        """The shards may be uneven, so DTensor is told the whole tensor's shape and strides."""
        whole = torch.empty(x.size(0), LENGTH, x.size(1), FEATURES, device="meta").transpose(1, 2)
        return DTensor.from_local(x, context, [Shard(2)], shape=whole.shape, stride=whole.stride())

    operands = sharded(query), sharded(key), sharded(value)
    return collectives.dtensor.scaled_dot_product_attention(
        *operands, is_causal=True, enable_gqa=True, strategy=args.strategy
    ).to_local()


parser = argparse.ArgumentParser()
parser.add_argument("--strategy", choices=["ring", "ulysses", "gather"], default="ring")
parser.add_argument("--replicas", type=int, default=1, help="parts of the batch")
parser.add_argument("--bfloat16", action="store_true", help="with gradients summed in float32")
args = parser.parse_args()

dist.init_process_group(backend="densecoll")
size, device = dist.get_world_size(), torch.device("cpu")
if args.replicas < 1 or size % args.replicas:
    parser.error(f"--replicas must divide the {size} ranks")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
everyone = init_device_mesh(device.type, (size,))
shape = args.replicas, size // args.replicas
grid = init_device_mesh(device.type, shape, mesh_dim_names=("data", "context"))
context = grid["context"]

torch.manual_seed(0)
model = Transformer().to(device)
alone = copy.deepcopy(model)  # In one process and in float32, to compare with.
text = torch.randint(VOCABULARY, (2 * args.replicas, LENGTH + 1)).to(device)
positions = torch.arange(LENGTH, device=device)
own_text = text.chunk(args.replicas)[grid.get_local_rank("data")]
share = -(-LENGTH // context.size())  # As Shard cuts a dimension.
own_positions = positions[share * context.get_local_rank() :][:share]

policy = MixedPrecisionPolicy(torch.bfloat16 if args.bfloat16 else None, torch.float32)
for module in (*model.blocks, model):
    fully_shard(module, mesh=everyone, mp_policy=policy)
if args.bfloat16:
    collectives.fsdp.enable(model)  # The gradients travel as bfloat16, and give the same sums.
optimizers = [torch.optim.SGD(each.parameters(), lr=1.0) for each in (model, alone)]

for step in range(5):
    # FSDP2 averages the gradients over all ranks, so each divides by the mean number of tokens.
    tokens = len(text) * LENGTH
    loss = model(own_text, own_positions, sharded_attention) / (tokens / size)
    want = alone(text, positions, whole_attention) / tokens
    torch.autograd.backward([loss, want])
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    average = loss.detach()
    dist.all_reduce(average, dist.ReduceOp.AVG)
    if dist.get_rank() == 0:
        print(f"step {step}: loss {average:.5f}, in one process {want:.5f}", flush=True)

dist.destroy_process_group()
