"""Retries for everything that talks to the Hub."""

import random
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import httpx2
from huggingface_hub import get_session
from huggingface_hub.errors import OfflineModeIsEnabled
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt

from hf_ext.console import say

T = TypeVar("T")

# In seconds.
FIRST_WAIT = 2.0
LONGEST_WAIT = 60
LONGEST_SILENCE = 120.0


def with_retries(call: Callable[[], T], what: str, max_retries: int = 5, also: tuple[type[Exception], ...] = ()) -> T:
    """Run `call`, and again after each transient failure, at most `max_retries` more times.

    `what` starts the line printed before each wait, as in "Downloading gpt2". `also` names more errors that count
    as transient when no HTTP status says otherwise. The last error is raised as it is.
    """

    def announce(state: RetryCallState) -> None:
        say(
            f"{what} failed ({describe(_error_of(state))}). "
            f"Retry {state.attempt_number} of {max_retries} in {state.upcoming_sleep:.0f} s."
        )

    return Retrying(
        retry=retry_if_exception(lambda error: is_transient(error, also)),
        stop=stop_after_attempt(max_retries + 1),
        wait=lambda state: wait_before_retry(state.attempt_number, _error_of(state)),
        before_sleep=announce,
        sleep=time.sleep,
        reraise=True,
    )(_with_bounded_waits, call)


def wait_before_retry(retry: int, error: BaseException) -> float:
    """Seconds of jittered exponential backoff, or the server's Retry-After if that is longer, up to LONGEST_WAIT."""
    response = response_of(error)
    asked = response.headers.get("Retry-After", "").strip() if response is not None else ""
    # A generator of its own: the global one is seeded alike on every rank, and is part of the state that a run resumes.
    backoff = min(FIRST_WAIT * 2 ** (retry - 1), LONGEST_WAIT) * random.Random().uniform(0.5, 1)
    return min(max(backoff, int(asked) if asked.isdecimal() else 0), LONGEST_WAIT)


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


def _with_bounded_waits(call: Callable[[], T]) -> T:
    """The Hub client retries some requests itself, waits as long as a server asks, and never times out."""
    hooks = get_session().event_hooks
    hooks["request"].append(_set_timeout)
    hooks["response"].append(_cap_requested_wait)
    try:
        return call()
    finally:
        hooks["request"].remove(_set_timeout)
        hooks["response"].remove(_cap_requested_wait)


def _set_timeout(request: httpx2.Request) -> None:
    own = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {phase: seconds or LONGEST_SILENCE for phase, seconds in own.items()}


def _cap_requested_wait(response: httpx2.Response) -> None:
    for header, seconds in (("Retry-After", r"^\s*\d+\s*$"), ("RateLimit", r"(?<=t=)\d+")):
        if header in response.headers:
            capped = re.sub(seconds, lambda asked: str(min(int(asked[0]), LONGEST_WAIT)), response.headers[header])
            response.headers[header] = capped


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _error_of(state: RetryCallState) -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    return error
