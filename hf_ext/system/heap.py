"""When freed memory goes back to the system."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # glibc's numbers for them


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Stop glibc from returning large blocks, which every step would fault in again: a fifth of a full-tuning step."""
    _call_glibc("mallopt", _MMAP_MAX, 0)
    _call_glibc("mallopt", _TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        # After any `mallopt`, glibc no longer raises its thresholds as large blocks are freed. This is where it stops.
        for option, value in ((_MMAP_MAX, 65536), (_MMAP_THRESHOLD, 2**25), (_TRIM_THRESHOLD, 2**26)):
            _call_glibc("mallopt", option, value)


def return_freed_memory() -> None:
    """glibc keeps what is freed below the top of its heap."""
    _call_glibc("malloc_trim", 0)


def release_memory() -> None:
    """Give back what a model held. Its trainer and callbacks refer to each other, so only the collector frees it."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    return_freed_memory()


def _call_glibc(function: str, *arguments: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        getattr(ctypes.CDLL(None), function)(*arguments)
