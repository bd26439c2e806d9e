"""The mock's shared library, which the run script has preloaded."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint, c_void_p

import torch

_library = ctypes.CDLL("libmockgpu.so")


def _function(name, result, *arguments):
    return ctypes.CFUNCTYPE(result, *arguments)((f"mockgpu_{name}", _library))


allow_contexts = _function("allow_contexts", None, c_uint)
backing = _function("backing", c_size_t, c_size_t)
counts = _function("counts", c_char_p)
fail_launch = _function("fail_launch", None, c_char_p, c_int)
fail_nccl = _function("fail_nccl", None, c_bool)
fill = _function("fill", None, c_int, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t)
hang_nccl = _function("hang_nccl", None, c_bool)
hold = _function("hold", None, c_int, c_void_p)
ignore = _function("ignore", None, c_char_p)
release_holds = _function("release_holds", None)
set_full = _function("set_full", None, c_bool)
settle = _function("settle", None)
skip_nccl = _function("skip_nccl", None, c_bool)
take_faults = _function("take_faults", c_char_p)
take_nccl_calls = _function("take_nccl_calls", c_char_p)
take_turn = _function("take_turn", c_int, c_int, c_void_p, c_char_p, c_void_p, c_size_t)


def current_stream(index):
    """A device and its current stream, as the library's functions take them."""
    return index, torch._C._cuda_getCurrentRawStream(index)
