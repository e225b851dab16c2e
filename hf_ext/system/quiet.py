"""Keep the libraries' own notices and bars off the terminal, and their start-up short."""

import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet_libraries(verbose: bool = False) -> Iterator[None]:
    """Errors still show. `log_level` (as `verbose`), TRANSFORMERS_VERBOSITY or `python -W` brings the rest back."""
    from transformers.utils import logging as upstream

    if verbose or sys.warnoptions or "TRANSFORMERS_VERBOSITY" in os.environ:
        yield
        return

    def bar(factory: type, args: tuple, kwargs: dict) -> object:
        return factory(*args, **{**kwargs, "disable": True})

    hook = upstream.set_tqdm_hook(bar)  # Not disable_progress_bar(), which would hide downloads too.
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
        upstream.set_tqdm_hook(hook)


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
