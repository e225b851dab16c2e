"""The caches in which oneDNN and PyTorch keep a CPU kernel for each shape of 16-bit matmul.

Each holds 1,024 by default, and rows of many lengths fill them: about 700 MB together. They have no interface but
these variables, which they read at the first such matmul.
"""

import os

# oneDNN and PyTorch each keep a kernel for 1,024 shapes of 16-bit matmul, and rows of many lengths fill that: about
# 700 MB. Their only interface is these variables, read at the first such matmul. Ours take 330 to 490 MB.
# PyTorch's cache stands in front of oneDNN's, and a kernel that it lacks is quickly found there.
ONEDNN_CAPACITY, PYTORCH_CAPACITY = "704", "16"
_ONEDNN, _ONEDNN_ALIAS = "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "DNNL_PRIMITIVE_CACHE_CAPACITY"


_bounded_in_time = False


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
