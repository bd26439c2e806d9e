"""Unchanged layers on DTensors that are sharded in space."""

import copy
import functools
import itertools
import json
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import collectives
from support import dtensors, models
from support.dtensors import noise, placements, spread

pytestmark = pytest.mark.models(usually="shm-3,gloo-4")

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Call(nn.Module):
    def __init__(self, function, *arguments, **options):
        super().__init__()
        self.call = function, arguments, options

    def forward(self, x):
        return self.call[0](x, *self.call[1], **self.call[2])

    def extra_repr(self):
        return str(self.call)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def assert_near(got, want, dtype):
    """Compares each rank's own shard, to within a part of the largest value."""
    scale = want.nan_to_num().abs().max().item() if want.numel() else 0
    tolerance = {"atol": TOLERANCES[dtype] * max(scale, 1), "rtol": 0, "equal_nan": True}
    same = dtensors.assert_same if hasattr(got, "placements") else assert_close
    same(got.detach().to(want.dtype), want.detach(), **tolerance)


def compare(layer, whole, mesh, placed, distribute=True, run=None):
    """Checks the result, the gradients and the buffers against float64, and returns the result."""
    from torch.distributed.tensor import distribute_module

    dtype = whole.dtype
    ours = copy.deepcopy(layer).to(models.here(), dtype)
    alone, x = copy.deepcopy(ours).double(), whole.detach().double().requires_grad_()
    try:
        want = alone(x)
        gradient = noise(*want.shape, seed=9).to(dtype)
        want.backward(gradient.double())
        shards = spread(whole, mesh, placed).requires_grad_()
        ours = distribute_module(ours, mesh) if distribute else ours
        with collectives.dtensor.enable():
            got = (run or nn.Module.__call__)(ours, shards)
        got.backward(spread(gradient, mesh, ["R"] * mesh.ndim))
        assert got.dtype == dtype
        assert_near(got, want, dtype)
        assert_near(shards.grad, x.grad, dtype)
        for a, b in zip(ours.parameters(), alone.parameters(), strict=True):
            assert_near(a.grad, b.grad, dtype)
        for a, b in zip(ours.buffers(), alone.buffers(), strict=True):
            assert_near(a, b, dtype)
    except Exception as error:
        case = f"{layer} on {dtype} {list(whole.shape)}, strides {whole.stride()}, placed {placed}"
        raise AssertionError(case) from error
    return got


def draws(dice, count, low, high):
    return tuple(dice.randint(low, high) for _ in range(count))


def convolution(dice, n):
    stride, padding = draws(dice, n, 1, 3), draws(dice, n, 0, 4)
    if dice.random() < 0.2:
        stride, padding = 1, dice.choice(["same", "valid"])
    mode = dice.choice(["zeros", "zeros", "zeros", "reflect", "replicate", "circular"])
    window = draws(dice, n, 1, 4), stride, padding, draws(dice, n, 1, 2)
    return getattr(nn, f"Conv{n}d")(4, 6, *window, dice.choice([1, 2]), dice.random() < 0.5, mode)


def transposed_convolution(dice, n):
    stride, dilation = draws(dice, n, 1, 3), draws(dice, n, 1, 2)
    extra = tuple(dice.randrange(max(pair)) for pair in zip(stride, dilation, strict=True))
    window = draws(dice, n, 1, 4), stride, draws(dice, n, 0, 3), extra
    return getattr(nn, f"ConvTranspose{n}d")(4, 6, *window, dice.choice([1, 2]), True, dilation)


def pooling(dice, n):
    kernel, ceil = draws(dice, n, 1, 4), dice.random() < 0.5
    window = (
        kernel,
        dice.choice([None, draws(dice, n, 1, 3)]),
        [dice.randint(0, k // 2) for k in kernel],
    )
    if dice.random() < 0.5:
        return getattr(nn, f"MaxPool{n}d")(*window, draws(dice, n, 1, 2), ceil_mode=ceil)
    divisor = [dice.choice([None, 3])] * (n > 1)
    return getattr(nn, f"AvgPool{n}d")(*window, ceil, dice.random() < 0.5, *divisor)


def padding(dice, n):
    mode, sides = (
        dice.choice(["constant", "reflect", "replicate", "circular"]),
        draws(dice, 2 * n, -1, 5),
    )
    if mode == "constant":
        return Call(F.pad, sides + draws(dice, dice.choice([0, 2, 4]), 0, 2), value=1.5)
    return Call(F.pad, [abs(side) for side in sides] if mode == "circular" else sides, mode)


def interpolation(dice, n):
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][n - 1]
    options = {"mode": dice.choice(["nearest", "nearest-exact", "area", *smooth, *smooth])}
    if options["mode"] in smooth:
        options |= {
            "align_corners": dice.random() < 0.5,
            "antialias": n == 2 and dice.random() < 0.3,
        }
    if dice.random() < 0.5:
        return Call(F.interpolate, draws(dice, n, 1, 17), **options)
    factors = [dice.choice([0.25, 0.5, 0.7, 2.0, 3.0, 3.3]) for _ in range(n)]
    return Call(F.interpolate, None, factors, recompute_scale_factor=dice.random() < 0.3, **options)


def norm(dice, n):
    affine, tracks = dice.random() < 0.7, dice.random() < 0.7
    kind = dice.choice([f"BatchNorm{n}d", f"InstanceNorm{n}d", "GroupNorm"])
    if kind == "GroupNorm":
        layer = nn.GroupNorm(dice.choice([1, 2, 4]), 4, 0.1, affine)
    else:
        layer = getattr(nn, kind)(4, 0.1, 0.3, affine, tracks)
    for tensor in (*layer.parameters(), *layer.buffers()):
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 1.5)
    return layer.train(dice.random() < 0.8)


def adaptive_pooling(dice, n):
    sizes = dice.choice([1, tuple(dice.choice([1, 2, 5] + [None] * (n > 1)) for _ in range(n))])
    return getattr(nn, f"Adaptive{dice.choice(['Avg', 'Max'])}Pool{n}d")(sizes)


KINDS = convolution, transposed_convolution, pooling, padding, interpolation, norm, adaptive_pooling


def distinct(shape):
    """Values between -2 and 2 that still differ in bfloat16, within a plane of up to 256."""
    order = noise(*shape).flatten(2).argsort().view(shape)
    return (order - order.amax() // 2).double() / 64


@models.computing()
def random_layers(rank, size, kind, cases):
    dice, done = random.Random(f"{kind} {size}"), 0
    make = next(each for each in KINDS if each.__name__ == kind)
    while done < cases:
        torch.manual_seed(done)
        n, mesh = dice.randint(1, 3), dice.choice(dtensors.meshes())
        layer, shape = (
            make(dice, n),
            (dice.randint(1, 3), 4, *draws(dice, n, 1, [23, 13, 6][n - 1])),
        )
        dtype = dice.choice([torch.float64, torch.float64, *TOLERANCES])
        last = n > 1 and dice.random() < 0.5
        whole = (channels_last(distinct(shape)) if last else distinct(shape)).to(dtype)
        try:
            for x in whole, whole.double():
                copy.deepcopy(layer).to(x)(x.detach().requires_grad_()).sum().backward()
        except (RuntimeError, ValueError):
            continue  # torch refuses these arguments, for this shape or dtype.
        placed = [dice.choice([0, 1, "R", *list(range(2, n + 2)) * (6 // n)]) for _ in mesh.shape]
        got = compare(layer, whole, mesh, placed, distribute=dice.random() < 0.7)
        if make is not adaptive_pooling:
            gathers = make in (convolution, transposed_convolution, norm)
            assert got.placements == placements("R" if gathers and p == 1 else p for p in placed)
        if last and min(shape[2:]) > 1:
            assert all(x.movedim(1, -1).is_contiguous() for x in (got, got.to_local())), layer
        done += 1


@pytest.mark.parametrize("kind", [kind.__name__ for kind in KINDS])
def test_random_layers_equal_one_process(ranks, request, kind):
    ranks.run(random_layers, kind, request.config.getoption("--cases") // 2)


@models.computing()
def sending(rank, size):
    """An inner rank sends a row each way, and the gradients of two."""
    mesh, whole = dtensors.meshes()[0], channels_last(noise(2, 4, 8 * size, 8 * size))
    neighbours = (rank > 0) + (rank < size - 1)
    layers = [(nn.Conv2d(4, 4, 3, padding=1), 1), (nn.Conv2d(4, 4, 1, 2), 0), (nn.MaxPool2d(2), 0)]
    layers += [(nn.ConvTranspose2d(4, 4, 2, 2), 0), (Call(F.interpolate, None, 2, "bilinear"), 1)]
    for (layer, rows), dim in itertools.product(layers, (2, 3)):
        x = spread(whole, mesh, [dim]).requires_grad_()
        with (
            collectives.dtensor.enable(),
            mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as calls,
        ):
            got = layer.to(whole)(x)
            got.backward(got.detach())
        sent = [[m.tensor for m in c.args[0] if m.op is dist.isend] for c in calls.call_args_list]
        row = whole.numel() // whole.size(dim)
        assert [[p.numel() for p in parts] for parts in sent] == [[row] * neighbours] * 2 * rows
        for part in sent[0] if sent else ():
            assert part.untyped_storage().data_ptr() == x.to_local().untyped_storage().data_ptr()


def test_only_halos_travel_and_they_are_views(peers):
    peers.run(sending)


@models.computing()
def unusual_inputs(rank, size):
    mesh, whole = dtensors.meshes()[-1], noise(2, 4, 9, 7)
    torch.manual_seed(0)
    conv, rows = nn.Conv2d(4, 4, 3, padding=1), [2] * mesh.ndim
    for layer in (
        conv,
        nn.MaxPool2d(2),
        nn.ReflectionPad2d(2),
        nn.InstanceNorm2d(4),
        nn.AdaptiveAvgPool2d(1),
    ):
        compare(layer, whole[0], mesh, [1] * mesh.ndim)  # It has no batch.
        compare(layer, whole, mesh, ["sum"] * mesh.ndim)
    compare(Call(F.pad, (2, 5)), whole.flatten(), mesh, [0] * mesh.ndim)
    compare(Call(F.pad, (1, 0, -2, 3), "circular"), whole, mesh, rows)
    compare(nn.Conv2d(4, 4, 7, padding=6, dilation=2), whole[:, :, :2], mesh, rows)
    compare(nn.PixelShuffle(2), whole, mesh, rows)
    compare(nn.PixelUnshuffle(3), noise(2, 4, 15, 6), mesh, rows)
    holed = whole.clone()
    holed[:, :, 0] = torch.nan
    with collectives.dtensor.enable():
        got = F.interpolate(spread(holed, mesh, rows), (12, 7), mode="area").full_tensor()
        assert_close(got, F.interpolate(holed, (12, 7), mode="area"), equal_nan=True)
        filters, general = noise(4, 4, 3, 3), (None, [2, 1], [1, 1], [1, 1], True, [0, 0], 1)
        for call in (
            lambda x, w: F.conv2d(input=x, weight=w, padding=2, stride=2),
            lambda x, w: torch.convolution(x, w, *general),
            lambda x, w: torch.ops.aten.convolution.default(x, w, *general),
        ):
            got = call(spread(whole, mesh, rows), spread(filters, mesh, [0] * mesh.ndim))
            assert_close(got.full_tensor(), call(whole, filters))
        for function in torch.batch_norm, torch.instance_norm:
            running = noise(2, 2, 4)[:1].repeat(2, 1, 1)
            for x, (mean, variance) in zip(
                (whole, spread(whole, mesh, rows)), running, strict=True
            ):
                function(x, None, None, mean, variance, True, 0.1, 1e-5, False)
            assert_close(*running)
        net = nn.Sequential(conv, nn.BatchNorm2d(4), nn.ReLU(inplace=True)).to(whole.device)
        with torch.autocast(whole.device.type, torch.bfloat16):
            got = net(spread(whole.float(), mesh, rows)).full_tensor()
            assert_close(got, net(whole.float()), atol=0.05, rtol=0)
        with torch.inference_mode():
            got = net.eval()(spread(whole.float(), mesh, rows)).full_tensor()
            assert_close(got, net(whole.float()))


def test_inputs_of_other_forms(ranks):
    ranks.run(unusual_inputs)


@models.computing()
def far_from_zero(rank, size):
    """A mean of squares would lose the variance, and a sum in float16 would overflow."""
    mesh, whole = dtensors.meshes()[0], noise(2, 4, 21, 16) + 1000
    layers = (
        nn.BatchNorm2d(4, affine=False),
        nn.GroupNorm(2, 4, affine=False),
        nn.AdaptiveAvgPool2d(1),
    )
    for layer, dtype, form in itertools.product(
        layers, (torch.float32, torch.float16), (torch.clone, channels_last)
    ):
        x, layer = form(whole).to(dtype), layer.to(whole.device)
        with collectives.dtensor.enable():
            got = layer.float()(spread(x, mesh, [2])).full_tensor()
        assert_close(got.double(), layer.double()(x.double()), atol=5e-3, rtol=1e-3)


def test_statistics_are_stable(ranks):
    ranks.run(far_from_zero)


@models.computing()
def losing(rank, size):
    dice = random.Random(size)
    for case in range(20):
        mesh, shape = dice.choice(dtensors.meshes()), draws(dice, dice.randint(1, 4), 1, 6)
        scores = noise(shape[0], 5, *shape[1:], seed=case)
        labels = (noise(*shape, seed=case) * 9).long() % 6  # 5 is ignored.
        labels.view(-1)[0] = 1
        options = {"reduction": dice.choice(["mean", "mean", "sum", "none"]), "ignore_index": 5}
        options["weight"] = dice.choice([None, noise(5).abs()])
        function = dice.choice([F.cross_entropy, F.nll_loss])
        if function is F.cross_entropy:
            options["label_smoothing"] = dice.choice([0.0, 0.2])
            if dice.random() < 0.2:
                labels, options["ignore_index"] = scores.cos().softmax(1), -100
        placed = [dice.choice([0, *range(2, scores.dim())]) for _ in mesh.shape]
        if options["reduction"] == "mean" and mesh.ndim > 1 and min(mesh.shape) > 1:
            placed[1] = dice.choice([1, placed[1]])
        sharded = dice.choice([labels, spread(labels, mesh, [0] * mesh.ndim)])

        def loss(x, function=function, options=options, both=(labels, sharded)):
            return function(x, both[hasattr(x, "placements")], **options)

        compare(Call(loss), scores, mesh, placed)

    scores, mesh = noise(2, 3, 5, 4).sigmoid(), dtensors.meshes()[-1]
    losses = [
        F.mse_loss,
        F.smooth_l1_loss,
        F.huber_loss,
        F.soft_margin_loss,
        F.binary_cross_entropy,
    ]
    losses.append(functools.partial(F.binary_cross_entropy_with_logits, pos_weight=scores[0, 0]))
    for function, reduction in itertools.product(losses, ("mean", "sum", "none")):
        layer = Call(function, scores.flip(2), reduction=reduction)
        compare(layer, scores, mesh, [dice.randrange(4) for _ in mesh.shape])


def test_a_mean_loss_counts_the_labels_of_all_ranks(ranks):
    ranks.run(losing)


def other_operators():
    def unpool(x):
        return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape)

    def with_indices(pool, *arguments):
        return lambda x: sum(pool(x, *arguments, return_indices=True))

    yield unpool
    yield with_indices(F.max_pool2d, 3, 2, 1)
    yield with_indices(F.adaptive_max_pool2d, 3)
    yield lambda x: F.fractional_max_pool2d(
        x, 2, 2, _random_samples=x.detach()[..., 0, :2].sin() ** 2
    )
    yield lambda x: F.lp_pool2d(x, 2, 3, 2)
    yield lambda x: F.unfold(x, 3, padding=1)
    yield lambda x: F.fold(x.flatten(2), (x.size(2) + 1, x.size(3) + 1), 2)
    yield lambda x: x.unfold(2, 3, 2)
    yield lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False)
    yield lambda x: F.local_response_norm(x, 3)
    yield lambda x: F.layer_norm(x, x.shape[1:])
    yield lambda x: x.mean((2, 3))
    yield lambda x: x.var((0, 2, 3))
    yield lambda x: x.amax((2, 3))
    yield lambda x: x.roll(1, 2).flip(3)
    yield lambda x: torch.constant_pad_nd(x, (1, 2, 2, 1), 0.5)
    yield lambda x: torch.group_norm(x, 2)
    yield lambda x: F.mse_loss(x, x.detach().cos(), weight=x.detach().abs())
    for loss in F.l1_loss, F.kl_div, F.poisson_nll_loss, F.hinge_embedding_loss:
        yield lambda x, loss=loss: loss(x, x.detach().cos().abs())


@models.computing()
def left_to_torch(rank, size):
    mesh, wrong = dtensors.meshes()[0], []
    for whole, dim in (noise(2, 4, 2 * size, 6), 2), (noise(2, 4, 6, 2 * size + 1), 3):
        for index, function in enumerate(other_operators()):
            x, shards = whole.clone().requires_grad_(), spread(whole, mesh, [dim]).requires_grad_()
            want = function(x)
            want.square().sum().backward()
            pairs = []
            try:
                with collectives.dtensor.enable():
                    got = function(shards).full_tensor()
                    pairs.append((got, want))
                    got.square().sum().backward()
                    pairs.append((shards.grad.full_tensor(), x.grad))
            except (RuntimeError, AssertionError):
                pass  # Which operators torch has rules for depends on its version.
            if not all(a.shape == b.shape and torch.allclose(a, b) for a, b in pairs):
                wrong.append((index, dim))
    assert not wrong, wrong


@pytest.mark.models(usually="shm-3")
def test_operators_that_are_left_to_torch_are_right_or_raise(peers):
    peers.run(left_to_torch)


@models.computing()
def refusing(rank, size):
    from torch.distributed.tensor import DTensor

    mesh, whole, filters = dtensors.meshes()[0], noise(2, 4, 1, 5), noise(4, 4, 3, 3)
    x, group = spread(whole, mesh, [2]), dist.new_group(backend="gloo")
    other = DeviceMesh.from_group(group, whole.device.type, mesh_dim_names=("gloo",))
    uncut = DTensor.from_local(whole, mesh, placements([3]), shape=x.shape, stride=x.stride())
    with collectives.dtensor.enable():
        for call, error, words in [
            (lambda: F.conv2d(x, filters), RuntimeError, "Kernel size"),  # Also where x is empty.
            (lambda: F.pad(x, (0, 0, 1, 1), "reflect"), RuntimeError, "Padding size"),
            (lambda: F.group_norm(x, 3), ValueError, "3 groups do not divide"),
            (lambda: F.instance_norm(x[..., :1]), ValueError, "more than 1 value"),
            (lambda: F.conv2d(spread(whole, other, [3]), filters), ValueError, "would be wrong"),
            (lambda: F.conv2d(x, spread(filters, other, ["R"])), ValueError, "another on"),
            (lambda: F.max_pool2d(uncut, 1), ValueError, "as torch.chunk does"),
            (lambda: collectives.halo_exchange(whole, 2, -1), ValueError, "width is -1"),
            (lambda: collectives.halo_exchange(whole, 4, 1), IndexError, "dim is 4"),
            (lambda: collectives.halo_exchange(whole, 2, 1, sizes=[3] * size), ValueError, "is 3"),
        ]:
            with pytest.raises(error, match=words):
                call()
        loss = F.group_norm(x.requires_grad_(), 2).sum()
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(loss, x, create_graph=True)
    dist.destroy_process_group(group)


@pytest.mark.models(usually="shm-3")
def test_bad_arguments_are_named(peers):
    peers.run(refusing)


def network(normalises=True):
    torch.manual_seed(0)
    norms = [nn.BatchNorm2d(6, track_running_stats=normalises == "tracking"), nn.GroupNorm(2, 6)]
    return nn.Sequential(
        nn.Conv2d(4, 6, 3, padding=1, padding_mode="circular"),
        *norms * bool(normalises),
        nn.Tanh(),
        nn.MaxPool2d(3, 2, 1),
        nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
        nn.ConvTranspose2d(6, 3, 3, 2),
        nn.Tanh(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(3, 2),
    )


@models.computing()
def whole_networks(rank, size):
    mesh, whole = dtensors.meshes()[-1], channels_last(noise(2, 4, 11, 9))
    for placed in ([2, 3], [0, 2], [3, 3]) if mesh.ndim == 2 else ([2], [3]):
        for reentrant in False, True:  # Backward comes after the end of enable().
            run = functools.partial(checkpoint, use_reentrant=reentrant)
            compare(network(), whole, mesh, placed, run=run)

        def penalty(model, x):
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            return slope.square() * 1e4

        layers = network(normalises=False)[:-2]
        wrapper = Call(lambda x, layers=layers: penalty(layers.to(whole), x))
        compare(wrapper, whole, mesh, placed)


def test_a_network_with_checkpoints_and_second_derivatives(ranks):
    ranks.run(whole_networks)


@models.computing()
def compiling(rank, size):
    torch.compiler.reset()
    compiled = torch.compile(lambda model, x: model(x), backend="aot_eager", fullgraph=True)
    whole = channels_last(noise(2, 4, 11, 9))
    compare(network("tracking"), whole, dtensors.meshes()[0], [2], run=compiled)


@pytest.mark.models(usually="shm-2")
def test_a_network_compiles_into_one_graph(peers):
    peers.run(compiling)


def benchmarking(rank, size, path):
    from collectives.bench import arguments, ranks

    assert ranks.measure(arguments.read(f"resnet50 --image 128 -n 1 -w 0 -J {path}".split())) == 0


@pytest.mark.pools("shm")
@pytest.mark.models(usually="shm-2", size=2)
def test_a_rank_of_the_benchmark_keeps_little_more_than_its_share(peers, tmp_path):
    peers.run(benchmarking, tmp_path / "results.json")
    ours, alone = json.loads((tmp_path / "results.json").read_text())["results"]
    assert (ours["backend"], ours["wrong"], alone["backend"]) == ("densecoll", 0, "alone")
    assert 1 < ours["kept_over_share"] < 1.25
