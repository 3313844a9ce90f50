"""Keeping the memory that one step frees for the next."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # as in malloc.h
_NEVER = -1
_LARGEST = 32 << 20  # that glibc takes from its heap. Left alone, it arrives there too, and trims at twice that.
_VARIABLES = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"}


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Glibc hands freed activations and gradients back to the system, and the next step faults them in page by page.

    It does not while this lasts, unless the user has set it up through its variables.
    """
    if platform.libc_ver()[0] != "glibc" or _VARIABLES & os.environ.keys():
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _LARGEST)
    libc.mallopt(_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST)
        libc.malloc_trim(0)
