"""Tensors in any layout, with guard bytes, and the right answers from plain torch."""

import ctypes
import functools
import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from hypothesis import strategies as st


def _dtypes(names):
    return [getattr(torch, name) for name in names.split()]


INTEGERS = _dtypes("int8 int16 int32 int64 uint8 uint16 uint32 uint64")
FLOAT8 = _dtypes("float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu")
FLOATS = _dtypes("float32 float16 bfloat16 float64") + FLOAT8
COMPLEX = _dtypes("complex32 complex64 complex128")
OPAQUE = _dtypes("float4_e2m1fn_x2 bits16")
DTYPES = [*FLOATS, *INTEGERS, torch.bool, *COMPLEX, *OPAQUE]
OPS = ["SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM"]
GUARD = 0xA5

all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def ops_for(dtype):
    if dtype in FLOATS:
        return ["SUM", "AVG", "PRODUCT", "MIN", "MAX", "PREMUL_SUM"]
    if dtype in COMPLEX:
        return ["SUM", "AVG", "PRODUCT", "PREMUL_SUM"]
    if dtype in INTEGERS:
        return OPS[:-1]
    return [op for op in OPS[:-1] if op != "AVG"] if dtype == torch.bool else []


def reduce_op(name, factor=None):
    return (
        dist._make_nccl_premul_sum(factor) if name == "PREMUL_SUM" else getattr(dist.ReduceOp, name)
    )


@dataclass(frozen=True)
class Layout:
    """Per dimension, the step between elements and the padding after them."""

    order: tuple[int, ...]  # From the largest stride to the smallest.
    steps: tuple[int, ...]
    pads: tuple[int, ...]
    offset: int = 0

    @classmethod
    def dense(cls, *order):
        return cls(order, (1,) * len(order), (0,) * len(order))

    def strides(self, shape):
        strides, extent = [0] * len(shape), 1
        for d in reversed(self.order):
            strides[d] = extent * self.steps[d]
            extent *= max(shape[d], 1) * self.steps[d] + self.pads[d]
        return strides, extent


CONTIGUOUS = Layout.dense(0, 1, 2, 3)
CHANNELS_LAST = Layout.dense(0, 2, 3, 1)
NARROWED = Layout((0, 1, 2, 3), (1, 1, 1, 1), (0, 0, 0, 3), 1)


@st.composite
def layouts(draw, ndim):
    dims = tuple(range(ndim))
    channels_last = (*dims[:1], *dims[2:], *dims[1:2])
    order = draw(st.sampled_from([dims, channels_last]) | st.permutations(dims).map(tuple))
    if draw(st.booleans()):
        return Layout.dense(*order)
    steps = draw(st.tuples(*[st.sampled_from([1, 1, 1, 2, 3])] * ndim))
    pads = draw(st.tuples(*[st.sampled_from([0, 0, 1, 3])] * ndim))
    return Layout(order, steps, pads, draw(st.integers(0, 5)))


@st.composite
def shapes(draw, most):
    """Mostly shapes with a good share of `most` elements; also 0-dim and empty ones."""
    sizes = [3, 2, 5, 7, 16, 17, 33, 64, 85, 130, 1, 4]
    shape = []
    for _ in range(draw(st.sampled_from([4, 3, 2, 5, 1, 4, 2, 0]))):
        room = most // math.prod(shape)
        shape.append(draw(st.sampled_from([size for size in sizes if size <= room])))
    if shape and draw(st.integers(0, 19)) == 19:
        shape[draw(st.integers(0, len(shape) - 1))] = 0
    return tuple(draw(st.permutations(shape)))


def as_bytes(tensor):
    """The same memory, with a last dimension of bytes. Any dtype can be copied and compared so."""
    width = tensor.element_size()
    return torch.empty(0, dtype=torch.uint8).set_(
        tensor.untyped_storage(),
        tensor.storage_offset() * width,
        (*tensor.shape, width),
        (*(stride * width for stride in tensor.stride()), 1),
    )


def copy_bits(view, values):
    """For any dtype. Whole integers are copied several times faster than their bytes."""
    width = view.element_size()
    word = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(width, torch.int64)
    as_bytes(view).view(word).copy_(as_bytes(values.reshape(view.shape)).view(word))


def guarded(shape, dtype, layout, data=None):
    """A view of memory that is otherwise full of guard bytes."""
    strides, extent = layout.strides(shape)
    memory = torch.full(((extent + layout.offset + 16) * dtype.itemsize,), GUARD, dtype=torch.uint8)
    view = memory.view(dtype).as_strided(shape, strides, layout.offset + 8)
    if data is not None:
        copy_bits(view, data)
    return view


def memory_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def memory_if(view, data):
    """What the view's whole storage would hold if the view held `data` and nothing else changed."""
    memory = memory_of(view).clone()
    twin = memory.view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset())
    copy_bits(twin, data)
    return memory


_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def assert_same_bytes(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    dense = all(each.is_cpu and each.is_contiguous() for each in (got, want))
    if dense and _memcmp(got.data_ptr(), want.data_ptr(), want.nbytes) == 0:
        return
    wrong = (got != want).nonzero().flatten()
    assert len(wrong) == 0, f"{len(wrong)} of {want.numel()} bytes differ, first at {int(wrong[0])}"


def noise(shape, dtype, seed):
    """Random bits."""
    generator = torch.Generator().manual_seed(seed)
    count = math.prod(shape) * dtype.itemsize + 16
    bits = torch.randint(256, (count,), generator=generator, dtype=torch.uint8)
    return bits.view(dtype)[: math.prod(shape)].view(shape)


def operands(shape, dtype, seed, any_order=False):
    """Values to reduce. With `any_order`, sums and products are exact, so order does not show."""
    if dtype in INTEGERS:
        return noise(shape, dtype, seed)
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if dtype in COMPLEX or any_order:
        whole = torch.randint(1, 8, (2, *shape), generator=generator).double()
        return (torch.complex(*whole) if dtype in COMPLEX else whole[0]).to(dtype)
    values = torch.randn(shape, generator=generator, dtype=torch.float64)
    return (values.abs() + 0.1 if dtype == torch.float8_e8m0fnu else values).to(dtype)


def _reduced_integers(parts, op):
    """In Python's own integers, which torch's unsigned types and wrapping cannot disturb."""
    dtype, bits = parts[0].dtype, 8 * parts[0].element_size()
    folds = {
        "SUM": sum,
        "AVG": lambda xs: abs(sum(xs)) // len(xs) * (1 if sum(xs) >= 0 else -1),
        "PRODUCT": math.prod,
        "MIN": min,
        "MAX": max,
        "BAND": lambda xs: functools.reduce(int.__and__, xs),
        "BOR": lambda xs: functools.reduce(int.__or__, xs),
        "BXOR": lambda xs: functools.reduce(int.__xor__, xs),
    }
    least = torch.iinfo(dtype).min
    columns = zip(*(part.flatten().tolist() for part in parts), strict=True)
    wrapped = [(folds[op](column) - least) % (1 << bits) + least for column in columns]
    return torch.tensor(wrapped, dtype=dtype).view(parts[0].shape)


def reduced(parts, op, factors=None):
    """The contract: in rank order, at least as wide as float32, and rounded once."""
    dtype = parts[0].dtype
    if dtype in INTEGERS:
        return _reduced_integers(parts, op)
    if dtype == torch.bool:
        fold = {"PRODUCT": "and", "MIN": "and", "BAND": "and", "BXOR": "xor"}.get(op, "or")
        return functools.reduce(getattr(torch, f"logical_{fold}"), parts)
    if dtype in COMPLEX and op != "PRODUCT":
        return torch.view_as_complex(reduced([torch.view_as_real(p) for p in parts], op, factors))
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    parts = [part.to(torch.complex128 if dtype in COMPLEX else wide) for part in parts]
    if op == "PREMUL_SUM":
        parts = [p * torch.tensor(f, dtype=wide) for p, f in zip(parts, factors, strict=True)]
    fold = {"PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}.get(op, torch.add)
    total = functools.reduce(fold, parts)
    return (total / torch.full_like(total, len(parts)) if op == "AVG" else total).to(dtype)


def ramp(rank, *shape, dtype=torch.float32):
    """Small whole numbers that differ by position and by rank."""
    return ((torch.arange(math.prod(shape)) * (rank + 3) + rank) % 61).view(shape).to(dtype)


def ramp_sum(ranks, *shape, dtype=torch.float32):
    return sum(ramp(rank, *shape) for rank in ranks).to(dtype)


class Scene:
    """One rank's tensors for a call. Every byte of their storages is compared afterwards."""

    def __init__(self, dtype):
        self._dtype, self._wanted = dtype, []

    def input(self, values, layout):
        return self.output(values, layout, before=values)

    def output(self, values, layout, before=None, dtype=None):
        view = guarded(values.shape, dtype or self._dtype, layout, before)
        self._wanted.append((view, memory_if(view, values)))
        return view

    def check(self):
        for view, wanted in self._wanted:
            assert_same_bytes(memory_of(view), wanted)
