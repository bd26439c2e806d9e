"""torchtitan, which has no mode for the CPU. The test presents the CPU to it as a GPU."""

import collections
import importlib
import json
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from support import unchanged


def pose_as_a_gpu():
    def nothing(*_):
        pass

    module = SimpleNamespace(
        set_device=nothing,
        synchronize=nothing,
        empty_cache=nothing,
        reset_peak_memory_stats=nothing,
        current_device=lambda: 0,
        get_device_name=lambda _: "A100",
        get_device_properties=lambda _: SimpleNamespace(total_memory=1 << 30),
        memory_stats=lambda _: collections.defaultdict(int),
    )
    # torchtitan looks for its device as it is imported.
    with mock.patch.multiple(
        torch._utils, _get_available_device_type=lambda: "cpu", _get_device_module=lambda _: module
    ):
        importlib.import_module("torchtitan.tools.utils")


def write_assets(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(50)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    os.makedirs(f"{folder}/texts")
    tokenizer.save(f"{folder}/tokenizer.json")
    with open(f"{folder}/texts/train.json", "w") as file:
        for row in range(40):
            print(json.dumps({"text": " ".join(f"w{row * i % 50}" for i in range(30))}), file=file)


def trains(folder, *parallelism):
    folder = f"{folder}/{os.environ['RANK']}"
    os.environ.update(HF_HOME=folder, HF_HUB_OFFLINE="1")
    write_assets(folder)
    pose_as_a_gpu()
    from torchtitan.config import ConfigManager
    from torchtitan.train import Trainer

    options = f"""--model.name llama3 --model.flavor debugmodel --model.hf_assets_path {folder}
        --training.dataset c4_test --training.dataset_path {folder}/texts --training.steps 3
        --training.seq_len 16 --training.local_batch_size 2 --training.mixed_precision_param float32
        --lr_scheduler.warmup_steps 1 --optimizer.implementation foreach --debug.seed 0
        --metrics.log_freq 1 --job.dump_folder {folder}"""
    trainer = Trainer(ConfigManager().parse_args([*options.split(), *parallelism]))
    if torch.distributed.group.WORLD._get_backend(torch.device("cpu")).name() == "gloo":
        for module in trainer.model_parts[0].modules():  # gloo has no PREMUL_SUM.
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)
    losses = []
    trainer.metrics_processor.log = lambda step, loss, *_, **__: losses.append(loss)
    trainer.train()
    trainer.close()
    return losses


def with_fsdp(folder):
    return trains(folder)


def with_tensor_parallel(folder):
    return trains(folder, "--parallelism.tensor_parallel_degree", "2")


@unchanged.under_each_launcher
@pytest.mark.parametrize("program", [with_fsdp, with_tensor_parallel])
def test_torchtitan(program, launcher):
    unchanged.check_beside_gloo(program, launcher)
