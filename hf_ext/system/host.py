"""Leave a user's process as it was. Trainer, Accelerate and DeepSpeed all take it for their own."""

import logging
import os
import random
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from tqdm import tqdm

from hf_ext.system.errors import RunError
from hf_ext.system.heap import release_memory

_ONE_AT_A_TIME = threading.RLock()  # Two threads would draw on the same random generators.


@contextmanager
def as_found() -> Iterator[None]:
    with _ONE_AT_A_TIME, warnings.catch_warnings(), ExitStack() as undo:
        undo.callback(_refill, os.environ, dict(os.environ))  # First, since imports change it too.
        undo.callback(random.setstate, random.getstate())
        _keep(undo, sys, "excepthook")
        _keep(undo, tqdm, "monitor_interval")
        tqdm.monitor_interval = 0  # Or else the first bar starts a thread for good.
        _keep_libraries(undo)
        undo.callback(release_memory)
        try:
            yield
        except BaseException as error:
            if isinstance(error, RunError) or not isinstance(error, Exception):
                _drop_locals(error)
            raise


def _keep_libraries(undo: ExitStack) -> None:
    import numpy as np
    import torch
    from accelerate.state import AcceleratorState, GradientState, PartialState
    from transformers.integrations import deepspeed

    undo.callback(np.random.set_state, np.random.get_state())
    undo.enter_context(torch.random.fork_rng(devices=range(torch.cuda.device_count())))
    undo.enter_context(torch.inference_mode(False))  # This ends the caller's no_grad too.
    if torch.cuda.is_initialized():
        undo.callback(torch.cuda.set_device, torch.cuda.current_device())
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    strict, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    undo.callback(torch.use_deterministic_algorithms, strict, warn_only=warns)
    _keep(undo, torch.backends.cudnn, "deterministic", "benchmark")
    _keep(undo, torch.backends, "fp32_precision")
    _keep(undo, torch.nn.functional, "linear")  # ZeRO-3 replaces it.
    _keep(undo, deepspeed, "_hf_deepspeed_config_weak_ref")
    deepspeed.unset_hf_deepspeed_config()
    for state in (PartialState, AcceleratorState, GradientState):
        undo.callback(_refill, state._shared_state, dict(state._shared_state))
        state._shared_state.clear()
    logger = logging.getLogger("transformers")
    undo.callback(logger.setLevel, logger.level)
    undo.callback(_end_compile_workers)


def _keep(undo: ExitStack, owner: Any, *names: str) -> None:
    for name in names:
        undo.callback(_put_back, owner, name, getattr(owner, name))


def _put_back(owner: Any, name: str, value: Any) -> None:
    if getattr(owner, name) != value:  # Setting one of torch's flags, even to its value, can change another.
        setattr(owner, name, value)


def _refill(mapping: MutableMapping[str, Any], before: dict[str, Any]) -> None:
    for name in mapping.keys() - before.keys():
        del mapping[name]
    mapping.update(before)


def _end_compile_workers() -> None:
    if workers := sys.modules.get("torch._inductor.async_compile"):
        workers.shutdown_compile_workers()


def _drop_locals(error: BaseException | None) -> None:
    """A notebook keeps the last traceback, whose frames hold the model. A bug's are left for the debugger."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            with suppress(RuntimeError):  # It is still running.
                frame.clear()
                frame.f_locals  # noqa: B018  This renews the copy that a call of locals() has left on it.
        error = error.__context__
