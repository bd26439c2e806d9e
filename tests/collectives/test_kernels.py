"""The kernels beside plain torch: for each instruction set, or with --device cuda, on the GPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from collectives._extension import _C
from support import device, tensors
from support.tensors import Layout, as_bytes, assert_same_bytes, guarded, memory_if, memory_of

if device.KIND:
    pytestmark = [pytest.mark.device, pytest.mark.parametrize("isa", [device.KIND])]
else:
    pytestmark = pytest.mark.parametrize("isa", _C.instruction_sets())
pack, unpack, reduce = map(device.on_twins, (_C.pack, _C.unpack, _C.reduce))
WIDTHS = [torch.uint8, torch.float16, torch.float32, torch.float64, torch.complex128]


def check_copies(isa, shape, dtype, layout):
    data = tensors.noise(shape, dtype, 1)
    flat = guarded(shape, dtype, Layout.dense(*range(len(shape))))
    want = memory_if(flat, data)
    pack(guarded(shape, dtype, layout, data), flat, isa)
    assert_same_bytes(memory_of(flat), want)

    view = guarded(shape, dtype, layout)
    want = memory_if(view, data)
    unpack(flat, view, isa)
    assert_same_bytes(memory_of(view), want)


def check_reduce(isa, parts, op, layout):
    output = guarded(parts[0].shape, parts[0].dtype, layout)
    want = memory_if(output, tensors.reduced(parts, op, [0.3] * len(parts)))
    reduce(parts, output, tensors.reduce_op(op, 0.3), isa)
    assert_same_bytes(memory_of(output), want)


@settings(max_examples=300)
@given(data=st.data(), shape=tensors.shapes(30_000), dtype=st.sampled_from(WIDTHS))
def test_pack_and_unpack(isa, data, shape, dtype):
    check_copies(isa, shape, dtype, data.draw(tensors.layouts(len(shape))))


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
@pytest.mark.parametrize("gap", [0, 2])
def test_every_channel_count(isa, dtype, gap):
    for channels in [*range(2, 35), 85, 129, 300]:
        layout = Layout((0, 2, 3, 1), (1, 1, 1, 1), (0, gap, 0, 0))
        check_copies(isa, (2, channels, 7, 307 if channels in (3, 85, 300) else 11), dtype, layout)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16], ids=str)
@pytest.mark.parametrize("channels", [3, 4, 64])
def test_aligned_planes(isa, dtype, channels):
    """A GPU transposes these in registers, since no guard bytes move either side's start."""
    data = tensors.operands((2, channels, 32, 48), dtype, 1)
    view = torch.empty_like(data, memory_format=torch.channels_last)
    unpack(data, view, isa)
    assert torch.equal(as_bytes(view), as_bytes(data))
    flat = torch.empty_like(data)
    pack(view, flat, isa)
    assert torch.equal(as_bytes(flat), as_bytes(data))
    parts = [data, tensors.operands(data.shape, dtype, 2)]
    reduce(parts, view, tensors.reduce_op("SUM"), isa)
    assert torch.equal(as_bytes(view), as_bytes(tensors.reduced(parts, "SUM")))


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((25 << 20,), Layout((0,), (1,), (0,), 3)),
        ((300_001,), Layout((0,), (2,), (0,))),
        ((300_001,), Layout((0,), (3,), (0,))),
        ((5003, 67), Layout((0, 1), (1, 1), (0, 3))),
        ((3, 100_003), Layout((0, 1), (1, 1), (0, 3))),
        ((700, 4096), Layout((1, 0), (2, 1), (0, 0))),
        ((97, 85, 33, 64), Layout.dense(3, 2, 1, 0)),
    ],
)
def test_sizes_that_have_loops_of_their_own(isa, shape, layout):
    check_copies(isa, shape, torch.uint8, layout)


@settings(max_examples=60)
@given(data=st.data(), shape=tensors.shapes(30_000), dtype=st.sampled_from(WIDTHS))
def test_pack_expanded(isa, data, shape, dtype):
    stored = tuple(size if data.draw(st.booleans()) else min(size, 1) for size in shape)
    layout = data.draw(tensors.layouts(len(shape)))
    view = guarded(stored, dtype, layout, tensors.noise(stored, dtype, 2)).expand(shape)
    flat = torch.empty(shape, dtype=dtype)
    pack(view, flat, isa)
    assert torch.equal(as_bytes(flat), as_bytes(view))


@pytest.mark.parametrize("sources", [1, 2, 7])
@pytest.mark.parametrize("dtype", [d for d in tensors.DTYPES if tensors.ops_for(d)], ids=str)
def test_every_reduction(isa, dtype, sources):
    parts = [tensors.operands((3, 101), dtype, seed) for seed in range(sources)]
    for op in tensors.ops_for(dtype):
        check_reduce(isa, parts, op, Layout.dense(0, 1))


@settings(max_examples=200)
@given(
    data=st.data(),
    shape=tensors.shapes(60_000),
    dtype=st.sampled_from([torch.bool, *tensors.FLOATS[:4], torch.complex128]),
    sources=st.sampled_from([2, 7]),
)
def test_reduce_into_any_layout(isa, data, shape, dtype, sources):
    parts = [tensors.operands(shape, dtype, seed) for seed in range(sources)]
    op = data.draw(st.sampled_from(tensors.ops_for(dtype)))
    check_reduce(isa, parts, op, data.draw(tensors.layouts(len(shape))))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", ["SUM", "AVG", "PRODUCT", "MIN", "MAX"])
def test_every_half_value(isa, dtype, op):
    """Subnormals, infinities, NaNs and ties in rounding included."""
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    parts = [every, every.roll(1), tensors.noise(every.shape, dtype, 3)]
    output = torch.empty_like(every)
    reduce(parts, output, tensors.reduce_op(op), isa)
    torch.testing.assert_close(output, tensors.reduced(parts, op), rtol=0, atol=0, equal_nan=True)


@pytest.mark.real_gpu
@pytest.mark.xdist_group("4_GiB")  # One at a time.
def test_more_than_2_to_the_31_elements(isa):
    rows, columns = 65_537, 32_771
    assert rows * columns > 1 << 31
    row_values, column_values = (tensors.noise((n,), torch.uint8, n) for n in (rows, columns))
    flat = torch.empty(rows, columns, dtype=torch.uint8)
    pack(row_values[:, None].expand(rows, columns), flat, isa)
    flat += column_values
    view = torch.empty(columns, rows, dtype=torch.uint8).t()
    unpack(flat, view, isa)
    for column in (0, 16_000, columns - 1):
        assert torch.equal(view[:, column], row_values + column_values[column])
    flat.zero_()
    pack(view, flat, isa)
    flat -= column_values
    flat -= row_values[:, None]
    assert flat.max() == 0
