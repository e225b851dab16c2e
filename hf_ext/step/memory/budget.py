"""How much memory a device has for this process, and how much the process holds."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from hf_ext.system.kernel_caches import evict_kernels

MB = 2**20

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # glibc's numbers for them


def held_bytes(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def peak_bytes(on_gpu: bool) -> int:
    """The most that this process has held of what max_memory_MB bounds."""
    if on_gpu:
        return torch.cuda.max_memory_reserved()
    import resource  # Windows has none, and the drop-in trainers run there.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def budget_bytes(device: torch.device, max_memory_MB: int | None = None) -> int:
    """What is free plus what the process holds, rounded down coarsely so that two launches agree."""
    if device.type == "cuda":
        room = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    else:
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        limits = [text for path in map(Path, _CONTAINER_LIMITS) if path.exists() for text in path.read_text().split()]
        room = psutil.virtual_memory().available // neighbours + held_bytes(device)
        room = min([room, *(int(text) // neighbours for text in limits if text.isdigit())])
    unit = 2 ** max(0, room.bit_length() - 5)
    room = room // unit * unit
    return room if max_memory_MB is None else min(room, max_memory_MB * MB)


class Watermark:
    """Frees matmul kernels each time that a CPU process grows close to its budget."""

    def __init__(self, budget: int) -> None:
        self.least = self.mark = 0.9 * budget

    def check(self) -> None:
        """Call this between steps."""
        held = held_bytes(torch.device("cpu"))
        if not self.mark:  # A step has run since, and has taken back what it needs.
            self.mark = max(self.least, held + 32 * MB)
        elif held > self.mark:
            self.mark = 0
            evict_kernels()
            if platform.libc_ver()[0] == "glibc":
                ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Stop glibc from returning large blocks, which every step would fault in again: a fifth of a full-tuning step."""
    _call_glibc("mallopt", _MMAP_MAX, 0)
    _call_glibc("mallopt", _TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        # After any `mallopt`, glibc no longer raises its thresholds as large blocks are freed. This is where it stops.
        for option, value in ((_MMAP_MAX, 65536), (_MMAP_THRESHOLD, 32 * MB), (_TRIM_THRESHOLD, 64 * MB)):
            _call_glibc("mallopt", option, value)


def return_freed_memory() -> None:
    """glibc keeps what is freed below the top of its heap."""
    _call_glibc("malloc_trim", 0)


def _call_glibc(function: str, *arguments: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        getattr(ctypes.CDLL(None), function)(*arguments)
