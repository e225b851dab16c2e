"""Failures that reach the user as one message, without a traceback."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

# The last two are all that torch.save says.
_NO_ROOM = (*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "file write failed", "unexpected pos")


class RunError(Exception):
    """The run cannot go on: a full disk, a diverged loss, a failed push."""

    exit_status = 1


class UserError(RunError):
    """A bad recipe or bad data. The message says where, what, and what to do."""

    exit_status = 2


def is_disk_full(error: BaseException | None) -> bool:
    """By its words: the writers of tokenizers, safetensors and torch raise types of their own, without an errno."""
    while error is not None:
        if any(words in str(error) for words in _NO_ROOM):
            return True
        error = error.__cause__ or error.__context__
    return False


@contextmanager
def naming_full_disk() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, RunError) or not is_disk_full(error):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise RunError(f"The disk is full ({cause}). Make room, and run the same command again.") from error
