"""torch's functional collectives, which DTensor and compiled programs call."""

import pytest
import torch
import torch.distributed as dist

from support import models
from support.models import here
from support.tensors import ramp, ramp_sum

pytestmark = pytest.mark.models(usually="shm-2,mpich-3")
# aot_eager traces as inductor does, and needs no C++ compiler.
MODES = ["eager", pytest.param("aot_eager", marks=pytest.mark.models(usually="shm-2"))]


def compiled(function, mode):
    if mode == "eager":
        return function
    torch.compiler.reset()
    options = models.QUICK_INDUCTOR if mode == "inductor" else None
    return torch.compile(function, backend=mode, fullgraph=True, dynamic=False, options=options)


def functional(*names):
    """The first that this torch has. 2.13 renamed some, and the old names warn."""
    from torch.distributed import _functional_collectives as module

    return next(getattr(module, name) for name in names if hasattr(module, name))


@models.computing()
def every_collective(rank, size, mode):
    all_reduce, broadcast = functional("all_reduce"), functional("broadcast")
    all_to_all, permute = functional("all_to_all_single"), functional("permute_tensor")
    gather = functional("all_gather_single", "all_gather_tensor")
    scatter = functional("reduce_scatter_single", "reduce_scatter_tensor")
    reduce_each = functional("all_reduce_coalesced")
    gather_each = functional("all_gather_single_coalesced", "all_gather_into_tensor_coalesced")
    scatter_each = functional("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced")
    group, everyone = dist.group.WORLD, range(size)

    def operands(r):
        """One is transposed, and the other has gaps."""
        views = ramp(r, 12, 12).to(here()).t(), ramp(r + 7, 24, 10).to(here())[:, 1::2]
        # Older versions refuse such views before a backend sees them.
        return views if torch.__version__ >= "2.13" else [view.contiguous() for view in views]

    def rows(sender, receiver):
        return (sender + 2 * receiver + 1) % 4

    sent, received = [rows(rank, r) for r in everyone], [rows(r, rank) for r in everyone]
    following = [(r + 1) % size for r in everyone]

    def program(x, y):
        return {
            "sum": all_reduce(x, "sum", group),
            "max": all_reduce(y, "max", group),
            "broadcast": broadcast(y, size - 1, group),
            "gathered": gather(y, 0, group),
            "scattered rows": scatter(y, "sum", 0, group),
            "scattered columns": scatter(x, "avg", 1, group),
            "even exchange": all_to_all(x, None, None, group),
            "uneven exchange": all_to_all(y[: sum(sent)], received, sent, group),
            "passed on": permute(x.flatten(), following, group),
            "sums": reduce_each([x, y], "sum", group),
            "gathers": gather_each([x, y], group),
            "scatters": scatter_each([x, y], "sum", [0, 0], group),
        }

    xs, ys = zip(*map(operands, everyone), strict=True)
    want = {
        "sum": sum(xs),
        "max": torch.stack(ys).amax(0),
        "broadcast": ys[-1],
        "gathered": torch.cat(ys),
        "scattered rows": sum(ys).chunk(size)[rank],
        "scattered columns": sum(xs).chunk(size, 1)[rank] / size,
        "even exchange": torch.cat([x.chunk(size)[rank] for x in xs]),
        "uneven exchange": torch.cat(
            [ys[s][sum(rows(s, r) for r in range(rank)) :][: rows(s, rank)] for s in everyone]
        ),
        "passed on": xs[rank - 1].flatten(),
        "sums": [sum(xs), sum(ys)],
        "gathers": [torch.cat(xs), torch.cat(ys)],
        "scatters": [sum(xs).chunk(size)[rank], sum(ys).chunk(size)[rank]],
    }
    inputs = operands(rank)
    torch.testing.assert_close(compiled(program, mode)(*inputs), want)
    assert torch.equal(inputs[0], xs[rank]) and torch.equal(inputs[1], ys[rank])


@pytest.mark.parametrize("mode", MODES)
def test_every_collective_on_strided_inputs(ranks, mode):
    ranks.run(every_collective, mode)


def assert_sums_only_the_view(rank, size, view_of, program):
    want, memory = ramp(rank, 6, 10), ramp(rank, 6, 10).to(here())
    view_of(want).copy_(view_of(ramp_sum(range(size), 6, 10)))
    program(memory)
    assert torch.equal(memory.cpu(), want)


def with_gaps(memory):
    return memory[1:, 2:9:3]


def transposed_with_gaps(memory):
    return memory.t()[::2, 3:]


@models.computing()
def in_place_operator(rank, size, view_of):
    operators, group = torch.ops._c10d_functional, dist.group.WORLD.group_name

    def program(memory):
        operators.wait_tensor(operators.all_reduce_(view_of(memory), "sum", group))

    assert_sums_only_the_view(rank, size, view_of, program)


@pytest.mark.parametrize("view_of", [with_gaps, transposed_with_gaps])
def test_all_reduce_in_place_on_a_view_with_gaps(ranks, view_of):
    ranks.run(in_place_operator, view_of)


@models.computing()
def compiled_in_place(rank, size, mode):
    """torch.compile refuses all_reduce_ itself. Inductor turns this call into it, on a copy."""

    def program(memory):
        dist.distributed_c10d.all_reduce(transposed_with_gaps(memory))

    assert_sums_only_the_view(rank, size, transposed_with_gaps, compiled(program, mode))


@pytest.mark.models(usually="shm-2")
@pytest.mark.parametrize("mode", ["aot_eager", models.INDUCTOR])
def test_compiled_all_reduce_on_a_view_with_gaps(ranks, mode):
    ranks.run(compiled_in_place, mode)


@models.computing()
def sharded_by_hand(rank, size, mode):
    """Each rank has its own rows of the input, and its own share of the hidden units."""
    gather = functional("all_gather_single_autograd", "all_gather_tensor_autograd")
    scatter = functional("reduce_scatter_single_autograd", "reduce_scatter_tensor_autograd")
    group = dist.group.WORLD

    def error(outputs, targets):
        return (outputs - targets).square().sum() / 100

    def loss_of_own_rows(x, up, down, targets):
        partial = (gather(x, 0, group) @ up).tanh() @ down
        return error(scatter(partial, "sum", 0, group), targets)

    def own(tensor, dim):
        return tensor.detach().chunk(size, dim)[rank].clone()

    torch.manual_seed(0)
    x, up, down, targets = (
        torch.randn(shape).div(2).to(here()) for shape in [(12, 7), (7, 24), (24, 5), (12, 5)]
    )
    wholes = {"x": (x, 0), "up": (up, 1), "down": (down, 0)}
    shards = {name: own(tensor, dim).requires_grad_() for name, (tensor, dim) in wholes.items()}
    optimizer = torch.optim.SGD(
        [*shards.values(), *(tensor.requires_grad_() for tensor in (x, up, down))], models.RATE
    )
    program = compiled(loss_of_own_rows, mode)
    for _ in range(models.STEPS):
        optimizer.zero_grad()
        outputs = (x @ up).tanh() @ down
        error(outputs, targets).backward()
        loss = program(*shards.values(), own(targets, 0))
        loss.backward()
        got, want = {"loss": loss.detach()}, {"loss": error(own(outputs, 0), own(targets, 0))}
        for name, (tensor, dim) in wholes.items():
            got |= {name: shards[name].detach(), f"gradient of {name}": shards[name].grad}
            want |= {name: own(tensor, dim), f"gradient of {name}": own(tensor.grad, dim)}
        models.assert_within(got, want)
        optimizer.step()


@pytest.mark.parametrize("mode", MODES)
def test_training_through_collectives(ranks, mode):
    ranks.run(sharded_by_hand, mode)
