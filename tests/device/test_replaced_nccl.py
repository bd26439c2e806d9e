"""Programs that were written for torch's "nccl", under replacement."""

import datetime
import os
import pickle
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import collectives
from support import device, launch
from support.pool import eventually
from support.tensors import ramp, ramp_sum

BOTH = "cpu:gloo,cuda:nccl"


def start(backend, *replaced, **options):
    device.install()
    torch.cuda.set_device(device.here())
    os.environ["DENSECOLL_CUDA"] = "nccl"  # Even if the ranks must share a GPU.
    collectives.replace(*replaced)
    dist.init_process_group(backend, device_id=device.here(), **options)
    return dist.get_rank()


def saves_beside_training(backend, folder):
    rank = start(backend, "nccl", "gloo")
    if device.mock:  # The thread that saves has chosen no device, and so uses the first.
        device.mock.allow_contexts(0, device.here().index)
    state = {"weight": ramp(0, 20, 30).to(device.here())}
    saving = dcp.async_save(state, checkpoint_id=folder)
    is_pending = torch.ones(1, device=device.here())
    while is_pending.item():
        total = ramp(rank, 20).to(device.here())
        dist.all_reduce(total)
        assert torch.equal(total.cpu(), ramp_sum(range(2), 20))
        dist.barrier()
        dist.all_reduce(is_pending.fill_(not saving.done()))
    saving.result()
    loaded = {"weight": torch.zeros(20, 30)}
    dcp.load(loaded, checkpoint_id=folder)
    assert torch.equal(loaded["weight"], ramp(0, 20, 30))
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", [BOTH, None])
def test_async_save_on_the_default_group(device_env, backend, tmp_path):
    program = launch.job(saves_beside_training, backend, str(tmp_path))
    launch.Plain().run(2, *program, env=device_env).check()


def mismatch_beside_torchs_gloo():
    rank = start(BOTH, "nccl")
    with pytest.raises(dist.DistBackendError, match="rank 0 passed 4 x float32"):
        dist.all_reduce(
            torch.ones(4, device=device.here(), dtype=[torch.float32, torch.int32][rank])
        )
        dist.barrier()
    os._exit(0)


def test_a_barrier_raises_a_mismatch_if_only_nccl_is_replaced(device_env):
    launch.Plain().run(2, *launch.job(mismatch_beside_torchs_gloo), env=device_env).check()


def peer_never_comes():
    rank = start("nccl", "nccl", timeout=datetime.timedelta(seconds=3))
    dist.barrier()  # NCCL's first call blocks the host, where no watchdog sees it.
    if rank == 0:
        dist.all_reduce(torch.ones(4, device=device.here()))
        time.sleep(30)  # The watchdog ends the process.
    eventually(lambda: os.path.exists(os.environ["TORCH_FR_DUMP_TEMP_FILE"] + "0"))
    os._exit(0)


@pytest.mark.mock
def test_a_timeout_writes_the_flight_record(device_env, tmp_path):
    env = {
        **device_env,
        "TORCH_FR_BUFFER_SIZE": "10",
        "TORCH_FR_DUMP_TEMP_FILE": str(tmp_path / "rank_"),
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500",
        "DENSECOLL_AGREE": "off",
    }
    ended = launch.Plain().run(2, *launch.job(peer_never_comes), env=env, timeout=40)
    assert ended.status != 0 and (tmp_path / "rank_0").exists(), ended.output
    entries = pickle.loads((tmp_path / "rank_0").read_bytes())["entries"]
    assert [[4]] in [entry["input_sizes"] for entry in entries]
