"""Stopping on request: at once before and after training, and at the end of a step during it."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hf_ext.system.console import say
from hf_ext.system.errors import RunError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
ECHO_SECONDS = 0.5  # A launcher passes on the Ctrl-C that the terminal has already sent to the whole group.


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
