"""Agreement between the processes of a run, on the host, so that it never waits for a GPU."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist


def gather(values: Sequence[float]) -> torch.Tensor:
    """Every rank's values: [ranks, len(values)]."""
    own = torch.tensor(values, dtype=torch.float64)
    if not dist.is_initialized():
        return own[None]
    rows = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, own, group=_host_group(dist.group.WORLD))
    return torch.stack(rows)


@cache
def _host_group(world: Any) -> Any:
    return world if "gloo" in dist.get_backend() else dist.new_group(backend="gloo")
