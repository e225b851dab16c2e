"""End all ranks of a run when one fails, with one message and one exit status."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hf_ext.system.console import is_rank_zero, say
from hf_ext.system.launcher import appear, own_rank, rank_count

# A rank that has not come to its own end this long after another's is waiting for it in a collective.
SECONDS_TO_FOLLOW = 5.0
POLL_SECONDS = 0.5


class Ending:
    """The first failure goes into the launcher's store, which a thread of each rank watches. Rank 0 prints it."""

    def __init__(self) -> None:
        self._store: Any = None
        self._over = threading.Event()

    def listen(self) -> None:
        from hf_ext.system.network import meeting_store

        self._store = meeting_store().clone()  # A connection serves one call at a time, and others may block on theirs.
        threading.Thread(target=self._watch, name="follow-ranks", daemon=True).start()

    @contextmanager
    def unhurried(self) -> Iterator[None]:
        """A rank that fails in this block is not stuck, however long it then takes to clean up."""
        try:
            yield
        except BaseException:
            self._over.set()
            raise

    def succeed(self) -> int:
        self._over.set()
        if self._store is not None:
            with suppress(RuntimeError):
                self._leave()
        return 0

    def fail(self, error: BaseException) -> int:
        """Returns the exit status of the first rank to fail."""
        self._over.set()
        status = getattr(error, "exit_status", None)
        message = str(error) if status else "".join(traceback.format_exception(error)).rstrip()
        if self._store is not None:
            # A launcher sends SIGTERM to the other ranks as soon as one exits.
            handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
            with suppress(RuntimeError):  # The store's host may have been killed.
                self._store.compare_set("failure", "", json.dumps([own_rank(), status or 1, message]))
                return self._report(message)
            signal.signal(signal.SIGTERM, handler)
        stopped = not isinstance(error, Exception) and status
        if not (is_rank_zero() or stopped):
            # The launcher ends all ranks when one exits. If rank 0 has the same error, that is its one printing.
            time.sleep(SECONDS_TO_FOLLOW)
        say(message, on_any_rank=not stopped)
        return status or 1

    def _watch(self) -> None:
        with suppress(RuntimeError):  # Ranks whose launcher was killed, and the store with it, go on to save.
            while not self._over.wait(POLL_SECONDS):
                if self._store.check(["failure"]) and not self._over.wait(SECONDS_TO_FOLLOW):
                    try:
                        status = self._report(None)
                    except RuntimeError:
                        status = 1
                    sys.stderr.flush()
                    os._exit(status)  # Nothing else ends a thread that waits in a collective.

    def _report(self, own: str | None) -> int:
        rank, status, message = json.loads(self._store.get("failure"))
        if not is_rank_zero():
            appear(self._store, ["said"], 2 * SECONDS_TO_FOLLOW)
        if self._store.add("speakers", 1) == 1:
            say(message if message == own or not rank else f"On rank {rank}: {message}", on_any_rank=True)
            self._store.set("said", "yes")
        self._leave()
        return status

    def _leave(self) -> None:
        """Rank 0 goes last, since it may be the store's host."""
        self._store.set(f"left/{own_rank()}", "yes")
        if is_rank_zero():
            appear(self._store, [f"left/{rank}" for rank in range(rank_count())], 2 * SECONDS_TO_FOLLOW)
