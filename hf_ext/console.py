"""The one way that hf_ext speaks during a run."""

import os
import sys

from tqdm import tqdm


def is_rank_zero() -> bool:
    """Every launcher sets RANK, so this holds before the process group exists too."""
    return int(os.environ.get("RANK", "0")) == 0


def say(message: str) -> None:
    """Print from rank 0, above the progress bar if there is one."""
    if is_rank_zero():
        tqdm.write(message, file=sys.stderr)
