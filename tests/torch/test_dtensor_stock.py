"""torch's own sharded attention over this backend. Only GPUs have rules for it."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from support import dtensors, models
from support.dtensors import noise, spread

pytestmark = [
    pytest.mark.models(usually="shm-2"),
    pytest.mark.pools("nccl", "agreeing", "staging"),
    pytest.mark.real_gpu,
]


@pytest.fixture
def gpus(peers):
    if not peers.run(has_flash_attention)[0]:
        pytest.skip("needs GPUs that have flash attention")
    return peers


def has_flash_attention(rank, size):
    return torch.cuda.get_device_capability(models.here()) >= (8,)


def problem(size):
    """Query, key, value and the result's gradient; then the result and their gradients."""
    given = [noise(size, 2 * size, 128 * size, 64, seed=s, dtype=torch.float16) for s in range(4)]
    leaves = [x.double().requires_grad_() for x in given[:3]]
    result = F.scaled_dot_product_attention(*leaves, is_causal=True)
    return given, [result.detach(), *torch.autograd.grad(result, leaves, given[3].double())]


def forward_and_backward(query, key, value, gradient):
    leaves = [x.requires_grad_() for x in (query, key, value)]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        result = F.scaled_dot_product_attention(*leaves, is_causal=True)
        gradients = torch.autograd.grad(result, leaves, gradient)
    for leaf in leaves:
        leaf.requires_grad_(False)
    return [result.detach(), *gradients]


def assert_close(got, want):
    torch.testing.assert_close([x.double() for x in got], want, atol=1e-2, rtol=1e-2)


@models.computing()
def flash_attention(rank, size, dim):
    given, want = problem(size)
    got = forward_and_backward(*(spread(x, dtensors.meshes()[0], [dim]) for x in given))
    assert got[0].placements == dtensors.placements([dim])
    assert_close([x.full_tensor() for x in got], want)


@pytest.mark.parametrize("dim", [0, 1], ids=["batch", "heads"])
def test_flash_attention_sharding(gpus, dim):
    gpus.run(flash_attention, dim)


@models.computing()
def ring_attention(rank, size, rotation):
    from torch.distributed.tensor.experimental import context_parallel
    from torch.distributed.tensor.experimental._attention import (
        context_parallel_unshard,
        set_rotate_method,
    )

    mesh = dtensors.meshes()[0]
    given, want = problem(size)
    set_rotate_method(rotation)
    # It shards the buffers in place, which it cannot do while they require gradients.
    with context_parallel(mesh, buffers=given, buffer_seq_dims=[2] * 4):
        assert given[0].size(2) == 128
        got = forward_and_backward(*given)
    assert_close(context_parallel_unshard(mesh, got, [2] * 4), want)


@pytest.mark.parametrize("rotation", ["allgather", "alltoall"])
def test_context_parallel(gpus, rotation):
    gpus.run(ring_attention, rotation)
