"""A shortage of threads, on demand."""

import contextlib
import ctypes


@contextlib.contextmanager
def no_new_threads():
    """No address space has room for a stack of this size."""
    libc = ctypes.CDLL(None)
    usual, huge = ctypes.create_string_buffer(128), ctypes.create_string_buffer(128)
    assert libc.pthread_getattr_default_np(usual) == libc.pthread_attr_init(huge) == 0
    assert libc.pthread_attr_setstacksize(huge, ctypes.c_size_t(1 << 60)) == 0
    assert libc.pthread_setattr_default_np(huge) == 0
    try:
        yield
    finally:
        assert libc.pthread_setattr_default_np(usual) == 0
