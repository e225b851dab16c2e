"""The launcher that started this process, if one did. Nothing here waits for torch to be imported."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

OWN_LAUNCHER = "HF_EXT_LAUNCHER_PID"
# A rank that is training has this long to end its step and save.
SECONDS_TO_SAVE = 600.0
# Any other may be waiting for its peers in C, where no handler runs, and would join the ranks of the next launch.
SECONDS_TO_STOP = 3.0


def is_launched() -> bool:
    """Whether a launcher started this process as a rank."""
    return int(os.environ.get("LOCAL_RANK", "-1")) >= 0


def own_rank() -> int:
    """Every launcher sets RANK and WORLD_SIZE, so these hold before the process group exists too."""
    return int(os.environ.get("RANK", "0"))


def rank_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def follow_launcher(is_training: Callable[[], bool]) -> None:
    """When the launcher dies, stop this rank as SIGTERM does, and kill it if that does not end it.

    Call it before any slow import: whichever process is the parent by then is taken for the launcher.
    """
    if not is_launched() or not {"TORCHELASTIC_RUN_ID", "CROSS_RANK", OWN_LAUNCHER} & set(os.environ):
        return
    chain = [psutil.Process()]
    parent = chain[0].parent()
    if parent is not None and "deepspeed.launcher.launch" in parent.cmdline():
        # The `deepspeed` command starts a second launcher, which goes on when the first is killed.
        chain.append(parent)
    parents = [process.ppid() for process in chain]
    if len(chain) == 1 and OWN_LAUNCHER in os.environ:
        parents = [int(os.environ[OWN_LAUNCHER])]

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            while [process.ppid() for process in chain] == parents:
                time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SECONDS_TO_SAVE if is_training() else SECONDS_TO_STOP)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="follow-launcher", daemon=True).start()


def appear(store: Any, keys: list[str], seconds: float) -> bool:
    """Wait for `keys`. The store's own wait is deaf to signals, and logs its time-out as an error."""
    deadline = time.monotonic() + seconds
    while not (found := store.check(keys)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return found
