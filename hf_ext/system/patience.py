"""Wait for ranks that download, read or checksum, which may take longer than any collective is allowed to."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

SECONDS_BETWEEN_LOOKS = 0.02


@contextmanager
def however_long() -> Iterator[None]:
    """Every rank enters this, and none leaves before the last has finished. The work inside runs no collective."""
    try:
        yield
    except Exception:
        _arrive()  # The others go on to where they would have heard of the failure.
        raise
    everyone = _arrive()
    while everyone and _count(0) < everyone:
        time.sleep(SECONDS_BETWEEN_LOOKS)


def _arrive() -> int:
    """The count at which all ranks have arrived."""
    if not dist.is_initialized():
        return 0
    return -(-_count(1) // dist.get_world_size()) * dist.get_world_size()


def _count(more: int) -> int:
    world: Any = dist.group.WORLD
    return world.get_group_store().add("hf_ext/arrivals", more)
