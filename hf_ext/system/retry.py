"""Retries for everything that talks to the Hub."""

import random
import time
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, TypeVar

import httpx2
from huggingface_hub import get_session
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import parse_ratelimit_headers
from tenacity import Retrying, retry_if_exception

from hf_ext.system.console import say

T = TypeVar("T")

# In seconds.
FIRST_WAIT = 2.0
LONGEST_WAIT = 60
LONGEST_WINDOW = 600  # twice the Hub's. A server that asks for more gets LONGEST_WAIT.
LONGEST_SILENCE = 120.0


def with_retries(
    call: Callable[[], T],
    what: str,
    max_retries: int = 5,
    also: tuple[type[Exception], ...] = (),
    silence: float | None = None,
) -> T:
    """Run `call`, and again after each transient failure, at most `max_retries` more times.

    `what` starts the line printed before each wait, as in "Downloading gpt2". `also` names more errors that count
    as transient when no HTTP status says otherwise. `silence` replaces LONGEST_SILENCE. The last error is raised
    as it is.
    """
    windows: list[float] = []  # when each rate limit that was met ends

    def set_timeout(request: httpx2.Request) -> None:
        own = request.extensions.get("timeout", {})
        request.extensions["timeout"] = {phase: seconds or silence or LONGEST_SILENCE for phase, seconds in own.items()}

    def bound_wait(response: httpx2.Response) -> None:
        if (asked := _asked_wait(response)) is None:
            return
        response.headers["Retry-After"] = str(asked)
        response.headers.pop("RateLimit", None)
        # Each of an upload's or a download's threads meets the same limit.
        if max_retries and response.status_code == 429 and asked and monotonic() >= max(windows, default=0):
            windows.append(monotonic() + asked)
            say(f"{what}: the Hub's rate limit is reached. Waiting {asked} s for it to end.")

    def attempt() -> T:
        """The Hub client retries some requests itself, waits in silence as long as is asked, and never times out."""
        hooks = get_session().event_hooks
        hooks["request"].append(set_timeout)
        hooks["response"].append(bound_wait)
        try:
            return call()
        finally:
            hooks["request"].remove(set_timeout)
            hooks["response"].remove(bound_wait)

    def announce(state: Any) -> None:
        response = response_of(error := state.outcome.exception())
        if not (windows and response is not None and response.status_code == 429 and _asked_wait(response)):
            retry = f"Retry {state.attempt_number} of {max_retries} in {state.upcoming_sleep:.0f} s."
            say(f"{what} failed ({describe(error)}). {retry}")

    return Retrying(
        retry=retry_if_exception(lambda error: is_transient(error, also)),
        stop=lambda state: max(state.attempt_number, len(windows)) > max_retries,
        wait=lambda state: wait_before_retry(state.attempt_number, state.outcome.exception()),  # type: ignore[union-attr, arg-type]
        before_sleep=announce,
        sleep=time.sleep,
        reraise=True,
    )(attempt)


def wait_before_retry(retry: int, error: BaseException) -> float:
    """Seconds of jittered exponential backoff, or what the server asks for if that is longer."""
    response = response_of(error)
    asked = _asked_wait(response) if response is not None else None
    # A generator of its own: the global one is seeded alike on every rank, and is part of the state that a run resumes.
    backoff = min(FIRST_WAIT * 2 ** (retry - 1), LONGEST_WAIT) * random.Random().uniform(0.5, 1)
    return max(backoff, asked + 1 if asked else 0)  # The server rounds down to whole seconds.


def is_transient(error: BaseException, also: tuple[type[Exception], ...] = ()) -> bool:
    """Whether trying again can help: a timeout, a rate limit, a server error or a broken connection."""
    if any(isinstance(cause, OfflineModeIsEnabled) for cause in _causes(error)):
        return False
    if (response := response_of(error)) is not None:
        return response.status_code in (408, 429) or response.status_code >= 500
    return any(
        isinstance(cause, (httpx2.TransportError, ConnectionError, TimeoutError, *also)) for cause in _causes(error)
    )


def response_of(error: BaseException) -> httpx2.Response | None:
    """The HTTP response behind an error, however the libraries have wrapped it."""
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if isinstance(response, httpx2.Response)), None)


def describe(error: BaseException) -> str:
    """A few words for a message. A request's address is left out, since an upload's carries a signature."""
    if (response := response_of(error)) is not None:
        return f"HTTP {response.status_code} {response.reason_phrase}".strip()
    cause = next((cause for cause in _causes(error) if isinstance(cause, httpx2.TransportError)), error)
    return f"{type(cause).__name__}: {cause}".splitlines()[0]


def _asked_wait(response: httpx2.Response) -> int | None:
    """Seconds until the rate limit's window ends, or those of Retry-After. Every answer of the Hub has a RateLimit."""
    limit, after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "").strip()
    asked = [int(after)] if after.isdecimal() else []
    if response.status_code == 429 and limit and not limit.remaining:
        asked.append(limit.reset_in_seconds)
    return max((seconds if seconds <= LONGEST_WINDOW else LONGEST_WAIT for seconds in asked), default=None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
