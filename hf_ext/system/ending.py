"""How a run ends early: on a signal, or on all ranks when one fails, with one message and one exit status."""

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
from hf_ext.system.errors import RunError
from hf_ext.system.launcher import appear, own_rank, rank_count

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
ECHO_SECONDS = 0.5  # A launcher passes on the Ctrl-C that the terminal has already sent to the whole group.
# A rank that has not come to its own end this long after another's is waiting for it in a collective.
SECONDS_TO_FOLLOW = 5.0
POLL_SECONDS = 0.5


class Stopped(BaseException):
    """Like KeyboardInterrupt, this passes through `except Exception`."""

    def __init__(self, number: int, outcome: str = "") -> None:
        name = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        super().__init__(f"Stopped by {name}. {outcome or 'Run the same command again to go on.'}")
        self.number = number
        self.exit_status = 130 if number == signal.SIGINT else 143


class Signals:
    """Stop at once before and after training, and at the end of a step during it."""

    def __init__(self) -> None:
        self.received = 0  # the number of the signal that is waiting for the step to end
        self._received_at = 0.0
        self.deferring = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        # Only the main thread can have handlers, and one that was set outside Python could not be put back.
        on_main = threading.current_thread() is threading.main_thread()
        numbers = [number for number in STOP_SIGNALS if on_main and signal.getsignal(number) is not None]
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def passed_on(self) -> Iterator[None]:
        """`handled`, in a user's process: once the run has stopped, the signal does what it would have done."""
        try:
            with self.handled():
                yield
        except Stopped as stop:
            if stop.number == signal.SIGINT:
                raise KeyboardInterrupt(str(stop)) from None
            say(stop)
            signal.raise_signal(stop.number)
            raise RunError(str(stop)) from None

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self.deferring = True
        try:
            yield
        finally:
            self.deferring = False
        if self.received:
            raise Stopped(self.received)

    def _handle(self, number: int, frame: object) -> None:
        insisted = number == self.received == signal.SIGINT and time.monotonic() - self._received_at > ECHO_SECONDS
        if insisted or not self.deferring:
            raise Stopped(number)
        if not self.received:
            self.received, self._received_at = number, time.monotonic()


class Ending:
    """The first failure goes into the launcher's store, which a thread of each rank watches. Rank 0 prints it."""

    def __init__(self) -> None:
        self._store: Any = None
        self._over = threading.Event()

    def listen(self) -> None:
        from hf_ext.system.ranks import meeting_store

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
