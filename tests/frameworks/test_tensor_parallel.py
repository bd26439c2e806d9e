"""Tensor parallel in transformers, and the example that generates text with it."""

import re
import sys
import tempfile

import torch
import torch.distributed as dist

from support import launch, unchanged
from support.llama import tiny_llama, tiny_tokenizer

IMPORTS = ("transformers.models.llama.modeling_llama",)


def generates(folder):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    with tempfile.TemporaryDirectory() as saved:
        tiny_llama().save_pretrained(saved)
        sharded = DistributedConfig(tp_plan="auto")
        model = AutoModelForCausalLM.from_pretrained(saved, distributed_config=sharded)
    assert dist.get_world_size() == 2
    prompt = torch.tensor([[5, 17, 60]])
    tokens = model.generate(prompt, min_new_tokens=6, max_new_tokens=6, do_sample=False)
    return [*tokens[0].tolist(), model(tokens, labels=tokens).loss.item()]


@unchanged.under_each_launcher
def test_tensor_parallel(launcher):
    unchanged.check_beside_gloo(generates, launcher, IMPORTS)


def test_the_example(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    example = [sys.executable, launch.ROOT / "examples" / "generate.py", "--model", tmp_path]
    output = launch.run([*example, "--prompt", "w5 w9", "--tokens", "4"], timeout=400).check()
    assert re.findall(r"^(\w+): [\d.]+ tokens a second", output, re.M) == ["gloo", "densecoll"]
    texts = re.findall(r"^w\d+(?: w\d+)*$", output, re.M)
    assert len(texts) == 2 and texts[0] == texts[1], output
