"""Bound the caches in which oneDNN and PyTorch keep a CPU kernel for each shape of 16-bit matmul.

Each holds 1,024 by default, and rows of many lengths fill them: about 700 MB together. They have no interface but
these variables, which they read at the first such matmul.
"""

import os
import sys

# Enough for the shapes of one layer on a row of 4,096 tokens, which every other layer then finds.
CAPACITY = "256"
_ONEDNN, _ONEDNN_ALIAS, _PYTORCH = (
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY",
    "DNNL_PRIMITIVE_CACHE_CAPACITY",
    "LRU_CACHE_CAPACITY",
)

_AFTER_TORCH = "torch" in sys.modules


def bound_kernel_caches() -> None:
    """The user's own values stay."""
    os.environ.setdefault(_ONEDNN, os.environ.get(_ONEDNN_ALIAS, CAPACITY))
    os.environ.setdefault(_PYTORCH, CAPACITY)


def may_be_unbounded() -> bool:
    """Whether our bound may have come after the first matmul."""
    return _AFTER_TORCH and os.environ.get(_ONEDNN) == CAPACITY


def evict_kernels() -> None:
    """Push oneDNN's kernels out with ones that take no room. PyTorch's share of them stays."""
    import torch

    if torch.backends.mkldnn.is_available():
        for size in range(1, 1025):
            torch.ones(size, dtype=torch.float32, device="cpu").to_mkldnn().relu()
