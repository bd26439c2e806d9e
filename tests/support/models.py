"""On a rank: tiny models, their data, and the record of their training, alone or in parallel.

A record maps words such as "step 1, gradient of head.weight" to whole tensors. Each rank makes the
single process's record itself, with no communication.
"""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import device

STEPS = 3
# A power of two makes an update's product exact, so a shard gets the bits that the whole would.
RATE = 0.25
# Where only the order of sums differs. The last bit of a weight is up to 4e-5 of its change.
FLOAT32 = 2e-4

INDUCTOR = pytest.param("inductor", marks=pytest.mark.real_gpu)  # It needs Triton there.
# Probing instruction sets and compiling their headers would take most of the time.
QUICK_INDUCTOR = {
    "cpp.vec_isa_ok": False,
    "cpp_cache_precompile_headers": False,
    "compile_threads": 1,
}


def here():
    return device.here() if device.KIND else torch.device("cpu")


@contextlib.contextmanager
def computing():
    """On a GPU: makes it the current one, as torch's wrappers expect, and keeps float32 whole."""
    if not device.KIND:
        yield
        return
    exact = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with torch.cuda.device(here()), exact:
        torch.cuda.init()  # Or DeviceMesh would choose a GPU.
        yield


def build(kind, seed=0):
    torch.manual_seed(seed)
    return kind().to(here())


def batch(kind, step, replica):
    generator = torch.Generator().manual_seed(100 * step + replica)
    return [tensor.to(here()) for tensor in kind.sample(generator)]


def loss_of(scores, labels):
    return F.cross_entropy(scores.flatten(0, -2).float(), labels.flatten())


class ConvNet(nn.Sequential):
    """Channels-last, with odd extents. It can be cut into up to four stages."""

    def __init__(self):
        blocks = [
            nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.Tanh())
            for before, after in [(3, 5), (5, 7), (7, 6), (6, 4)]
        ]
        blocks[-1].extend([nn.Flatten(), nn.Linear(4 * 9 * 7, 10)])
        super().__init__(*blocks)
        self.to(memory_format=torch.channels_last)

    @staticmethod
    def sample(generator):
        images = torch.randn(4, 3, 9, 7, generator=generator)
        labels = torch.randint(10, (4,), generator=generator)
        return images.contiguous(memory_format=torch.channels_last), labels


class SparseEmbedding(nn.Module):
    """Replicas share some rows, have others to themselves, and leave some untouched."""

    def __init__(self):
        super().__init__()
        self.rows = nn.Embedding(50, 6, sparse=True)
        self.head = nn.Linear(6, 10)

    def forward(self, tokens):
        return self.head(self.rows(tokens))

    @staticmethod
    def sample(generator):
        count = int(torch.randint(10, 30, (), generator=generator))
        return [torch.randint(limit, (count,), generator=generator) for limit in (50, 10)]


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )

    def forward(self, x):
        query, key, value = (
            project(x).unflatten(-1, (-1, 4)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = (query @ key.mT).softmax(-1) @ value
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(width), Attention(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 60), nn.Linear(60, width)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    """Its heads and its sequence divide by 1 to 4 ranks. Its vocabulary leaves uneven shards."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(37, 48)
        nn.init.normal_(self.embedding.weight, std=0.2)  # Larger weights would round updates away.
        self.blocks = nn.Sequential(Block(48), Block(48))
        self.head = nn.Linear(48, 37)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))

    @staticmethod
    def sample(generator):
        return torch.randint(37, (2, 3, 12), generator=generator).unbind()


def whole(tensor):
    """A plain copy of a tensor that may be sharded or sparse."""
    tensor = tensor.detach()
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).to_dense().clone()


def sgd(model, **options):
    # The foreach kernels refuse a mix of sharded and plain parameters.
    return torch.optim.SGD(model.parameters(), RATE, foreach=False, **options)


def record(model, backward, steps=range(STEPS), optimizer=None, unsharded=contextlib.nullcontext):
    """Trains. `backward(step)` leaves gradients, and returns the losses that it knows, by replica.

    Inside `unsharded()`, the model has its own parameters and their gradients.
    """
    optimizer = optimizer or sgd(model)
    with unsharded():
        start = {name: whole(parameter) for name, parameter in model.named_parameters()}
    found = {}
    for step in steps:
        optimizer.zero_grad()
        for replica, loss in backward(step).items():
            found[f"step {step}, loss of replica {replica}"] = whole(loss)
        with unsharded():
            for name, parameter in model.named_parameters():
                found[f"step {step}, gradient of {name}"] = whole(parameter.grad)
        optimizer.step()
    # Beside the parameters themselves, a wrong update could be within the tolerance.
    with unsharded():
        for name, parameter in model.named_parameters():
            found[f"change in {name}"] = whole(parameter) - start[name]
    return found


def as_replica(parallel, kind, replica):
    """The `backward` of one replica of a model that communicates."""

    def backward(step):
        inputs, labels = batch(kind, step, replica)
        loss = loss_of(parallel(inputs), labels)
        loss.backward()
        return {replica: loss}

    return backward


def mean(gradients):
    return torch.stack(gradients).float().mean(0)


def as_all_replicas(model, replicas, dtype=torch.float32, combine=mean):
    """The `backward` of a single process. It computes in `dtype`, on one batch after another."""

    def backward(step):
        working = copy.deepcopy(model).to(dtype)
        losses, gradients = {}, []
        for replica in range(replicas):
            inputs, labels = batch(type(model), step, replica)
            losses[replica] = loss_of(working(inputs), labels)
            gradients.append(torch.autograd.grad(losses[replica], list(working.parameters())))
        for parameter, *parts in zip(model.parameters(), *gradients, strict=True):
            parameter.grad = combine([part.to_dense() for part in parts]).float()
        return losses

    return backward


def alone(kind, replicas, **arithmetic):
    model = build(kind)
    return record(model, as_all_replicas(model, replicas, **arithmetic))


def assert_within(got, want, tolerance=FLOAT32):
    """Compares each entry of `got`. The tolerance is a share of that entry's largest value."""
    for what, tensor in got.items():
        assert tensor.shape == want[what].shape, what
        error = float((tensor - want[what]).abs().max() / want[what].abs().max())
        assert error <= tolerance, f"{what} is off by {error:.1e}, and may be by {tolerance:.1e}"


def assert_same_training(got, want, tolerance=FLOAT32):
    """`got` may lack only the losses of other replicas."""
    assert any("loss" in what for what in got)
    assert all("loss" in what for what in want.keys() - got.keys())
    assert_within(got, want, tolerance)
