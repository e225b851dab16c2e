"""The errors that a plainer or smaller step may avoid. Any other is a bug, and keeps its traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from traceback import walk_tb

import torch

from hf_ext.step.rows.examples import Unsupported
from hf_ext.system.errors import RunError

# The CPU's allocator, CUDA itself and cuBLAS raise no OutOfMemoryError.
_NO_MEMORY = ("can't allocate memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
_COMPILER = ("torch._dynamo", "torch._inductor", "torch.fx", "triton")
_MODEL = ("transformers", "peft", "torch.nn.modules.module")


class OutOfMemory(Unsupported):
    pass


class CompilerFailed(Unsupported):
    pass


def is_out_of_memory(error: BaseException | None) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(words in str(error) for words in _NO_MEMORY)


def setback(error: Exception) -> Exception:
    """For `together`: what all ranks are told of one's error, if it is of a kind that we know."""
    if isinstance(error, RunError | Unsupported):
        return error
    if is_out_of_memory(error):
        return OutOfMemory(_because(error))
    if type(error).__module__.startswith(_COMPILER):
        return CompilerFailed(_because(error))
    raise error


@contextmanager
def on_trial(any_error: bool = False) -> Iterator[None]:
    """Around a pass on made-up input. An error in the model's own code shows that it cannot take such input."""
    try:
        yield
    except Exception as error:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
        beyond_ours = takewhile(lambda module: not module.startswith("hf_ext."), reversed(modules))
        if isinstance(error, Unsupported) or not (any_error or any(name.startswith(_MODEL) for name in beyond_ours)):
            raise
        raise Unsupported(_because(error)) from error


def _because(error: BaseException) -> str:
    while inner := getattr(error, "inner_exception", None):  # The compiler's own errors only say that it failed.
        error = inner
    first, *others = [line.strip() for line in str(error).strip().splitlines()] or [""]
    # A C++ compiler's complaint comes after its command line, and a loader's after a long path.
    complaint = next((line for line in others if re.search(r"\berror:", line, re.IGNORECASE)), "")
    text = f"{first} {complaint or (others[0] if others and first.endswith(':') else '')}".strip().rstrip(".")
    return f"of {type(error).__name__}: {text if len(text) <= 400 else f'{text[:200]} ... {text[-200:]}'}"
