"""Agreement between the processes of a run. Every rank makes the same calls, and a lone process needs no group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from safetensors import SafetensorError

from hf_ext.errors import RunError, naming_full_disk

T = TypeVar("T")


def gather(value: T) -> list[T]:
    """`value` from every rank."""
    values = [value]
    if dist.is_initialized():
        values *= dist.get_world_size()
        dist.all_gather_object(values, value)
    return values


def from_rank_zero(value: T) -> T:
    return gather(value)[0]


def gather_numbers(values: Sequence[float]) -> torch.Tensor:
    """Every rank's values: [ranks, len(values)]. They travel between the hosts, so a step never waits for a GPU."""
    own = torch.tensor(values, dtype=torch.float64)
    if not dist.is_initialized():
        return own[None]
    rows = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, own, group=_host_group(dist.group.WORLD))
    return torch.stack(rows)


@contextmanager
def failing_together(where: object) -> Iterator[None]:
    """Wait for all ranks, and raise on each what failed on any, so that none is left waiting for a dead one."""
    own = None
    try:
        with naming_full_disk():
            yield
    except RunError as error:
        own = error
    except (OSError, SafetensorError) as error:
        own = RunError(f"{where} could not be written: {error}. Check the disk's free space and permissions.")
    for failure in filter(None, gather(own)):
        raise failure


@cache
def _host_group(world: Any) -> Any:
    return world if "gloo" in dist.get_backend() else dist.new_group(backend="gloo")
