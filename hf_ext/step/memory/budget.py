"""How much memory a device has for this process, and how much the process holds."""

import os
import sys
from pathlib import Path

import psutil
import torch

from hf_ext.system.heap import return_freed_memory
from hf_ext.system.kernel_caches import evict_kernels, may_be_unbounded

MB = 2**20

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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


def spare_bytes(device: torch.device, max_memory_MB: int | None) -> int:
    return budget_bytes(device, max_memory_MB) - held_bytes(device)


class Watermark:
    """Frees matmul kernels each time that a CPU process grows close to its budget."""

    def __init__(self, budget: int) -> None:
        # Bounded caches soon stop growing, so they may come closer.
        self.least = self.mark = (0.9 if may_be_unbounded() else 0.97) * budget

    def check(self) -> None:
        """Call this between steps."""
        held = held_bytes(torch.device("cpu"))
        if not self.mark:  # A step has run since, and has taken back what it needs.
            self.mark = max(self.least, held + 32 * MB)
        elif held > self.mark:
            self.mark = 0
            evict_kernels()
            return_freed_memory()
