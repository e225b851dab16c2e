"""When freed memory goes back to the system, and how much a CPU's matmul kernels may hold."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # glibc's numbers for them

# oneDNN and PyTorch each keep a kernel for 1,024 shapes of 16-bit matmul, and rows of many lengths fill that: about
# 700 MB. Their only interface is these variables, read at the first such matmul. Ours take 330 to 490 MB.
# PyTorch's cache stands in front of oneDNN's, and a kernel that it lacks is quickly found there.
ONEDNN_CAPACITY, PYTORCH_CAPACITY = "704", "16"
_ONEDNN, _ONEDNN_ALIAS = "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "DNNL_PRIMITIVE_CACHE_CAPACITY"


_bounded_in_time = False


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


def bound_kernel_caches(in_time: bool = False) -> None:
    """For a process that has a budget to keep. `in_time` says that it has run no matmul. The user's own values stay."""
    global _bounded_in_time
    _bounded_in_time = in_time or _bounded_in_time
    os.environ.setdefault(_ONEDNN, os.environ.get(_ONEDNN_ALIAS, ONEDNN_CAPACITY))
    os.environ.setdefault("LRU_CACHE_CAPACITY", PYTORCH_CAPACITY)


def may_be_unbounded() -> bool:
    return not _bounded_in_time


def evict_kernels() -> None:
    """Push oneDNN's kernels out with ones that take no room. PyTorch's share of them stays."""
    import torch

    if torch.backends.mkldnn.is_available():
        for size in range(1, 1025):
            torch.ones(size, dtype=torch.float32, device="cpu").to_mkldnn().relu()
