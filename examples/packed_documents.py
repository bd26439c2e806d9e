"""Trains an unchanged Hugging Face model on packed documents, with FSDP2 and a sharded sequence.

    mpirun -n 2 python examples/packed_documents.py [--length 8192] [--strategy ulysses]

The documents are the paragraphs of a text file, end to end. Every rank passes the whole batch, and
computes its own part of the sequence. Run it without mpirun for the losses of the stock model in
one process. It needs transformers.
"""

import argparse
import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import collectives.dtensor

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", type=Path, default=Path(__file__).parent.parent / "README.md")
parser.add_argument("--length", type=int, default=1024, help="tokens in the sequence")
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--strategy", choices=["ring", "ulysses", "gather"], default="ring")
args = parser.parse_args()

dist.init_process_group(backend="densecoll")
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
if dist.get_world_size() > 1:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    collectives.dtensor.shard_sequence(model, mesh, strategy=args.strategy)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)

# Positions start again in each document, and no document predicts the first token of the next.
documents = AutoTokenizer.from_pretrained(args.model)(args.text.read_text().split("\n\n"))
packed = itertools.cycle(pair for each in documents["input_ids"] for pair in enumerate(each))
positions, tokens = torch.tensor([list(itertools.islice(packed, args.length))]).to(device).unbind(2)
labels = tokens.masked_fill(positions == 0, -100)

optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(args.steps):
    loss = model(input_ids=tokens, position_ids=positions, labels=labels, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss:.5f} on {(positions == 0).sum()} documents", flush=True)

dist.destroy_process_group()
