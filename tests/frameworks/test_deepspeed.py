"""DeepSpeed, at each stage of ZeRO."""

import os
from unittest import mock

import torch

from support.unchanged import check_beside_gloo, loss_of, network, under_each_launcher


def trains_at_each_stage(folder):
    import deepspeed

    # With that operator, DeepSpeed compiles for minutes, and then sums CPU tensors by itself.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # Under mpirun, it puts its store at the first address that `hostname -I` prints.
    with mock.patch("subprocess.check_output", return_value=b"127.0.0.1"):
        deepspeed.init_distributed(distributed_port=int(os.environ["MASTER_PORT"]))
    losses = []
    for stage in range(4):
        model = network()
        engine = deepspeed.initialize(
            model=model,
            optimizer=torch.optim.AdamW(model.parameters(), 1e-2),
            config={"train_micro_batch_size_per_gpu": 6, "zero_optimization": {"stage": stage}},
        )[0]
        for _ in range(3):
            engine.backward(loss := loss_of(engine))
            engine.step()
            losses.append(loss.item())
    return losses


@under_each_launcher
def test_deepspeed(monkeypatch, launcher):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    check_beside_gloo(trains_at_each_stage, launcher, ("deepspeed",))
