"""The one way that hf_ext speaks during a run. No token and no escape code from a file gets through it."""

import re
import sys

from tqdm import tqdm

from hf_ext.system.launcher import own_rank

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{24,}")


def is_rank_zero() -> bool:
    return own_rank() == 0


def say(message: object, on_any_rank: bool = False) -> None:
    """Print from rank 0, above the progress bar if there is one. No token and no escape code gets through."""
    if on_any_rank or is_rank_zero():
        tqdm.write(printable(_HUB_TOKEN.sub("<token>", str(message))), file=sys.stderr)


def printable(text: str) -> str:
    """Spell out the control characters, which a terminal would obey, and the bytes of a name that is not UTF-8."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
