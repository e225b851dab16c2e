"""Keep the libraries' own notices and bars off the terminal, and their start-up short."""

import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_LIBRARIES = ["transformers", "trl", "peft", "accelerate", "datasets", "huggingface_hub", "bitsandbytes", "torch"]


@contextmanager
def quiet_libraries(log_level: str | None = None, in_host: bool = False) -> Iterator[None]:
    """Errors still show. `log_level`, TRANSFORMERS_VERBOSITY or `python -W` brings the rest back.

    With `in_host` the process is a user's, whose own logs and warnings go on showing.
    """
    from transformers.utils import logging as upstream

    if log_level in ("debug", "info", "warning") or sys.warnoptions or "TRANSFORMERS_VERBOSITY" in os.environ:
        yield
        return

    def bar(factory: type, args: tuple, kwargs: dict) -> object:
        return factory(*args, **{**kwargs, "disable": True})

    with warnings.catch_warnings(), ExitStack() as undo:
        # Not disable_progress_bar(), which would hide downloads too.
        undo.callback(upstream.set_tqdm_hook, upstream.set_tqdm_hook(bar))
        if in_host:
            warnings.filterwarnings("ignore", module=rf"({'|'.join(_LIBRARIES)}|deepspeed|hf_ext)\b")
            for logger in map(logging.getLogger, _LIBRARIES):
                undo.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.ERROR)
            logging.getLogger("DeepSpeed").addFilter(_is_error)  # It sets its own level when it is imported.
            undo.callback(logging.getLogger("DeepSpeed").removeFilter, _is_error)
        else:
            warnings.simplefilter("ignore")
            undo.callback(logging.disable, logging.NOTSET)
            logging.disable(logging.WARNING)
        yield


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


@contextmanager
def importing() -> Iterator[None]:
    """Imports make a million lasting objects, which the garbage collector would walk again and again, and at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)
