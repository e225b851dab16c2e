"""Agreement between the processes of a run. Every rank makes the same calls, and a lone process needs no group."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from safetensors import SafetensorError

from hf_ext.system.errors import RunError, naming_full_disk
from hf_ext.system.launcher import appear
from hf_ext.system.network import name_gloo_interface

T = TypeVar("T")
# Ranks in lockstep that meet the same error do so within this time of each other.
SECONDS_APART = 10.0

_failed_passes = count()


class Stranded(BaseException):
    """This rank has left a pass that the others are still in, so no handler can go on. Its cause says why."""


class _Failure(BaseException):
    """Sent by a rank in the place of the value that the others wait for."""


def gather(value: T, ranks: int | None = None) -> list[T]:
    """`value` from every rank. It travels between the hosts, so a step never waits for a GPU.

    A trainer gives its number of `ranks`, since one that trains alone may be in a process group of the user's.
    """
    values = [value]
    if dist.is_initialized() and ranks != 1:
        values *= dist.get_world_size()
        dist.all_gather_object(values, value, group=_host_group(dist.group.WORLD))
    for failure in (each for each in values if isinstance(each, _Failure)):
        raise failure
    return values


def from_rank_zero(value: T) -> T:
    return gather(value)[0]


def gather_numbers(values: Sequence[float]) -> torch.Tensor:
    """Every rank's values: [ranks, len(values)]."""
    return torch.tensor(gather(list(values)), dtype=torch.float64)


@contextmanager
def together(explain: Callable[[Exception], Exception], ranks: int | None = None) -> Iterator[None]:
    """If the block fails on any rank, raise on all what `explain` makes of the first one's error. It must pickle.

    The block may gather. Any other collective in it must be `in_lockstep`.
    """
    try:
        try:
            yield
        except Exception as error:
            failure = _Failure(explain(error))
            gather(failure, ranks)
            raise failure from None
        gather(None, ranks)
    except _Failure as heard:
        raise heard.args[0] from None


@contextmanager
def in_lockstep(sharded: bool) -> Iterator[None]:
    """Around a pass that gathers weights, if `sharded`. Only an error that every rank meets in it can be handled."""
    try:
        yield
    except Exception as error:
        if sharded and dist.is_initialized():
            store, number = _store(), next(_failed_passes)
            keys = [f"failed/{number}/{rank}" for rank in range(dist.get_world_size())]
            store.set(keys[dist.get_rank()], type(error).__name__)
            if not appear(store, keys, SECONDS_APART) or len(set(store.multi_get(keys))) > 1:
                raise Stranded("The other ranks cannot finish a sharded pass without this one.") from error
        raise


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


@contextmanager
def however_long() -> Iterator[None]:
    """Around work that may take longer than a collective is allowed to, and that runs none. No rank leaves early."""
    try:
        yield
    except Exception:
        _arrive()  # The others go on to where they would have heard of the failure.
        raise
    everyone = _arrive()
    while everyone and _count(0) < everyone:
        time.sleep(0.02)


def _arrive() -> int:
    """The count at which all ranks have arrived."""
    return -(-_count(1) // dist.get_world_size()) * dist.get_world_size() if dist.is_initialized() else 0


def _count(more: int) -> int:
    return _store().add("hf_ext/arrivals", more)


@contextmanager
def alone() -> Iterator[None]:
    """Hide the process group, so that nothing in the block waits for the other ranks."""
    world, dist.group.WORLD = dist.group.WORLD, None
    try:
        yield
    finally:
        dist.group.WORLD = world


def end_group(orderly: bool) -> None:
    """After a failure the others may be inside a collective, and NCCL's orderly end would wait for them."""
    if not orderly and "nccl" in dist.get_backend():
        dist.distributed_c10d._abort_process_group()
    else:
        dist.destroy_process_group()
    _host_group.cache_clear()


def is_first(event: str) -> bool:
    """Whether no other rank has come here. This one waits for none."""
    return not dist.is_initialized() or _store().add(event, 1) == 1


def _store() -> dist.Store:
    world: Any = dist.group.WORLD
    return world.get_group_store()


@cache
def _host_group(world: Any) -> Any:
    """Always a group of its own: under gloo too, a rank that has left an engine's collective must not pair with it."""
    store = _store()
    name_gloo_interface(store, dist.get_rank(), dist.get_world_size())
    return dist.new_group(backend="gloo", timeout=store.timeout)
