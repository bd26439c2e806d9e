"""Generates text under transformers' tensor parallel, on torch's own backend and then on densecoll.

    pip install transformers accelerate
    python examples/generate.py

The ranks never ask for densecoll. The two jobs differ only in DENSECOLL_REPLACE.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import time

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--ranks", type=int, default=3, help="must divide the model's attention heads")
parser.add_argument("--prompt", default="Why is the sky blue?")
parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
arguments = parser.parse_args()
if min(arguments.ranks - 1, arguments.tokens) < 1:
    parser.error("it takes at least 2 ranks and 1 token")


def generate() -> None:
    import torch
    import torch.distributed as dist
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.distributed import DistributedConfig

    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32, distributed_config=DistributedConfig(tp_plan="auto")
    )
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt").input_ids.to(model.device)

    rates = []
    for count in (2, *[arguments.tokens] * 3):  # The first round warms up.
        start = time.perf_counter()
        tokens = model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        answer = tokenizer.decode(tokens[0, prompt.shape[1] :])
        rates.append(count / (time.perf_counter() - start))
    if dist.get_rank() == 0:
        backend = dist.group.WORLD._get_backend(model.device).name()  # type: ignore[union-attr]
        rate = statistics.median(rates[1:])
        print(f"\n{answer}\n{backend}: {rate:.1f} tokens a second\n", flush=True)
    dist.destroy_process_group()


def launch(replace: str) -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        where = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = ["-m", "torch.distributed.run", *where, f"--nproc-per-node={arguments.ranks}"]
    env = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_PROGRESS_BARS": "1", **os.environ}
    command = [sys.executable, *torchrun, __file__, *sys.argv[1:]]
    return subprocess.call(command, env=env | {"DENSECOLL_REPLACE": replace})


if "RANK" in os.environ:
    generate()
else:
    sys.exit(launch(replace="") or launch(replace="nccl,gloo"))
