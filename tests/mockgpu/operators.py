"""Stands in for torch's own CUDA kernels, of which its wheels have no PTX.

Each operator that has a CUDA kernel runs its CPU kernel instead, on the same memory. It first waits
until its stream has drained, and it counts as an operation of that stream. Allocations, views,
fills of dense tensors, and copies that are one memcpy do not make the host wait.
"""

import contextlib
import ctypes
import re
import warnings

import torch

from mockgpu import library

# These launch no kernel, or have no CPU kernel to run instead.
_KEPT = re.compile(
    r"empty.*|resize_|_?set_|is_set_to|record_stream|_local_scalar_dense|_?pin_memory|is_pinned|"
    r"_fused_sdp_choice|_?(cudnn|miopen|cslt|triton)_.*|_use_cudnn.*"
)
_REFUSALS = {1: "in a capture", 2: "on a stream that is held"}  # By Turn, in operators.cpp.
_CPU = torch.device("cpu")
_registrations = torch.library.Library("aten", "IMPL")
_is_dense = torch.ops.aten.is_non_overlapping_and_dense.default


def _on_host(tensor):
    """A CPU tensor that shares the CUDA tensor's memory."""
    twin = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    if not tensor.numel():
        return twin.resize_(tensor.shape)
    storage = tensor.untyped_storage()
    address = library.backing(storage.data_ptr())
    memory = torch._C._construct_storage_from_data_pointer(address, _CPU, storage.nbytes())
    twin.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(twin, tensor.is_conj())
    torch._C._set_neg(twin, tensor.is_neg())
    return twin


def _take_turn(name, device, touched):
    """Waits for the device's current stream. `touched` has tensors, and whether each is written."""
    words = []
    for tensor, writes in touched:
        if tensor.numel():
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            span = 1 + sum((size - 1) * stride for size, stride in steps)
            words += tensor.data_ptr(), span * tensor.element_size(), writes
    listed = (ctypes.c_size_t * len(words))(*words)
    stream = library.current_stream(device.index)
    if refusal := library.take_turn(*stream, name.encode(), listed, len(words) // 3):
        raise NotImplementedError(f"mockgpu cannot run {name} {_REFUSALS[refusal]}")


def _store(tensor, result):
    """Gives a CUDA tensor the values of a CPU tensor of its shape."""
    _take_turn("aten results", tensor.device, [(tensor, True)])
    _on_host(tensor).copy_(result)
    return tensor


@contextlib.contextmanager
def _drawing(generator):
    """The CPU's generator draws, from a seed that the state of the GPU's determines."""
    with torch.random.fork_rng([]):
        offset = generator.get_offset()
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
        generator.set_offset(offset + 4)
        yield


class _Operands:
    """Takes one call's arguments to the host, and its results back."""

    def __init__(self):
        self.twins = {}  # By the id of each CPU twin: the CUDA tensor, and the twin.
        self.touched = []
        self.generator = None
        self._device = None

    @property
    def device(self):
        if self._device is None or self._device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return self._device

    def to_host(self, value, writes):
        if isinstance(value, list | tuple):
            return [self.to_host(item, writes) for item in value]
        if isinstance(value, torch.device):
            self._device = self._device or value
            return _CPU
        if isinstance(value, torch.Generator):
            self.generator = value
            return None
        if not isinstance(value, torch.Tensor) or not value.is_cuda:
            return value
        twin = _on_host(value)
        self.twins[id(twin)] = value, twin
        self.touched.append((value, writes))
        self._device = self._device or value.device
        return twin

    def to_device(self, value):
        if isinstance(value, list | tuple):
            return type(value)(map(self.to_device, value))
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in self.twins:
            return self.twins[id(value)][0]
        where = {"dtype": value.dtype, "device": self.device}
        return _store(torch.empty_strided(value.shape, value.stride(), **where), value)

    def follow_resizes(self):
        for tensor, twin in self.twins.values():
            if tensor.shape != twin.shape:
                tensor.resize_(twin.untyped_storage().nbytes() // twin.element_size())
                _store(tensor.as_strided_(twin.shape, twin.stride()), twin)


def _run(operator, name, arguments, options):
    schema, operands = operator._schema.arguments, _Operands()
    written = {each.name: bool(each.alias_info and each.alias_info.is_write) for each in schema}
    arguments = list(map(operands.to_host, arguments, written.values()))
    options = {key: operands.to_host(value, written[key]) for key, value in options.items()}
    if not torch._C._should_allow_numbers_as_tensors(operator.overloadpacket.__name__):
        for index, (each, value) in enumerate(zip(schema, arguments, strict=False)):
            # A number that torch had wrapped in a tensor reaches Python as the number again.
            if isinstance(each.type, torch.TensorType) and isinstance(value, int | float):
                dtype = torch.result_type(arguments[0], value)
                arguments[index] = torch.tensor(value, dtype=dtype, device=_CPU)
    _take_turn(name, operands.device, operands.touched)
    drawing = contextlib.nullcontext()
    if torch.Tag.nondeterministic_seeded in operator.tags:
        default = torch.cuda.default_generators[operands.device.index]
        drawing = _drawing(operands.generator or default)
    with drawing:
        result = operator(*arguments, **options)
    operands.follow_resizes()
    return operands.to_device(result)


def _below_the_modes(function):
    """Autograd, autocast and the modes have had their turn when a kernel is called."""

    def kernel(*arguments, **options):
        with (
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch._C._DisableAutocast(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
        ):
            return function(*arguments, **options)

    return kernel


def _on_the_cpu(name):
    """The kernel for an operator such as "add.Tensor"."""
    packet, _, overload = name.partition(".")

    @_below_the_modes
    def kernel(*arguments, **options):
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        return _run(operator, f"aten {name}", arguments, options)

    return kernel


@_below_the_modes
def _fill(tensor, value=0):
    if not _is_dense(tensor):
        return _on_the_cpu("fill_.Scalar")(tensor, value)
    if tensor.numel():
        element = torch.empty(1, dtype=tensor.dtype, device=_CPU)
        element.fill_(value)
        stream = library.current_stream(tensor.device.index)
        library.fill(*stream, tensor.data_ptr(), tensor.nbytes, element.data_ptr(), element.nbytes)
    return tensor


def _copy_kernel():
    native, strided = torch.library.get_kernel("aten::copy_", "CUDA"), _on_the_cpu("copy_")

    def form(tensor):
        return tensor.dtype, tensor.shape, tensor.is_conj(), tensor.is_neg()

    def is_one_memcpy(target, source):
        if form(target) != form(source):
            return False
        if target.is_contiguous() and source.is_contiguous():
            return True
        return target.stride() == source.stride() and _is_dense(target)

    def copy(keys, target, source, non_blocking=False):
        if target.device != source.device or is_one_memcpy(target, source):
            return native.call_boxed(keys, target, source, non_blocking)
        return strided(target, source)

    return copy


@_below_the_modes
def _add_sparse(tensor, other, *, alpha=1, out):
    """Gradients and to_dense() need this one. It computes on copies."""
    return out.copy_(torch.add(tensor.cpu(), other.cpu(), alpha=alpha))


def _has_a_kernel_to_replace(name):
    packet, _, overload = name.partition(".")
    if packet == "copy_" or _KEPT.fullmatch(packet):
        return False
    returns = torch._C._get_schema(f"aten::{packet}", overload).returns
    return not any(each.alias_info and not each.alias_info.is_write for each in returns)


def install():
    """torch calls this at the end of its import."""
    fills = {"fill_.Scalar": _fill, "zero_": _fill}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden.
        _registrations.impl("copy_", _copy_kernel(), "CUDA", with_keyset=True)
        _registrations.impl("add.out", _add_sparse, "SparseCUDA")
        _registrations.impl(
            "add_.Tensor", lambda x, y, **o: _add_sparse(x, y, **o, out=x), "SparseCUDA"
        )
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, name = qualified.partition("::")
            if namespace == "aten" and _has_a_kernel_to_replace(name):
                _registrations.impl(name, fills.get(name) or _on_the_cpu(name), "CUDA")
    warnings.filterwarnings("ignore", "Can't initialize NVML")
    # These would choose operators that have no CPU kernel.
    torch.backends.cudnn.enabled = False
    torch._C._set_cudnn_enabled = lambda enabled: None
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
