"""On a rank: what each Python snippet of the README and docs/ must have computed.

A check gets the snippet's names. Then, for each call of torch.randn, it gets every rank's values.
"""

import torch
import torch.distributed as dist
from torch.nn import functional
from torch.testing import assert_close

from support.tensors import ramp, ramp_sum


def own(tensor, dim):
    return tensor.tensor_split(dist.get_world_size(), dim)[dist.get_rank()]


def list_all_gather(got, xs):
    assert torch.equal(torch.stack(got.parts), torch.stack(xs).half())
    assert got.parts[0].is_contiguous(memory_format=torch.channels_last)


def along_any_dimension(got, xs):
    whole = torch.cat(xs, 1)
    assert torch.equal(got.whole, whole)
    assert got.whole.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(got.rows, own(whole, 2))
    assert_close(got.mine, own(whole, 1))
    assert torch.equal(got.x, sum(x.bfloat16().float() for x in xs).bfloat16().float())


def uneven_parts(got, tokens):
    assert torch.equal(got.everything, torch.cat(tokens, 1))
    assert torch.equal(got.heads, own(torch.cat(tokens, 1), 2))


def group_from_mpi4py(got):
    alike = range(dist.get_rank() % 2, dist.get_world_size(), 2)
    assert dist.get_process_group_ranks(got.model.process_group) == list(alike)


def attention(got, queries, keys):
    query, key = queries[0], keys[0]  # distribute_tensor takes rank 0's.
    want = functional.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)
    assert_close(got.mixed.full_tensor(), want)


def spatial_shards(got, xs):
    assert torch.equal(got.columns.to_local(), own(xs[0], 3))
    assert torch.equal(got.plane.to_local(), own(xs[0][0], 1))
    want = functional.interpolate(xs[0], size=(24, 24), mode="bicubic")
    assert_close(got.larger.full_tensor(), want)


def convolution_and_halos(got, xs):
    rank, weight = dist.get_rank(), got.model.weight.full_tensor().detach().requires_grad_()
    functional.conv2d(xs[0], weight, padding=1).sum().backward()
    assert_close(got.model.weight.grad.full_tensor(), weight.grad, rtol=0, atol=1e-3)
    padded = functional.pad(torch.cat(xs, 2), (0, 0, 1, 1))
    assert torch.equal(got.rows, padded.narrow(2, 64 * rank, 66))


def replacement(got):
    assert got.transport == "shm"
    later = dist.new_group(backend="gloo")._get_backend(torch.device("cpu"))
    assert isinstance(later, dist.ProcessGroupGloo)


def options(got):
    """With this workspace, 8 MiB take several chunks."""
    total = ramp(dist.get_rank(), 2 << 20)
    dist.all_reduce(total)
    assert torch.equal(total, ramp_sum(range(dist.get_world_size()), 2 << 20))


def fsdp_gradients(got, xs):
    first, last = got.model
    # The output's gradient is all ones, so each row of a layer's gradient is a multiple of one.
    want = last.weight.full_tensor().sum(0).outer(sum(xs).sum(0)) / len(xs)
    assert first.weight.grad.dtype == torch.float32
    assert_close(first.weight.grad.full_tensor(), want, rtol=0, atol=want.abs().max().item() / 32)


def ddp_gradients(got, xs):
    rounded = [x.sum(0).bfloat16().float() for x in xs]
    gradient = got.model.module.weight.grad
    assert torch.equal(gradient, gradient.bfloat16().float())
    assert_close(gradient, (sum(rounded) / len(xs)).expand(8, 64), rtol=0, atol=1 / 16)


# In the order of each page's snippets.
BY_PAGE = {
    "README.md": [list_all_gather],
    "api.md": [along_any_dimension, uneven_parts, group_from_mpi4py],
    "attention.md": [attention],
    "dtensor.md": [spatial_shards],
    "frameworks.md": [replacement],
    "settings.md": [options],
    "spatial.md": [convolution_and_halos],
    "training.md": [fsdp_gradients, ddp_gradients],
}
