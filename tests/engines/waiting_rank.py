"""A run that says that it has started, and then hangs, deaf to SIGTERM, where it would import the libraries."""

import os
import signal
import sys
import time
from pathlib import Path

from hf_ext import run


def hang(argv):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Path(argv[-1], os.environ["RANK"]).touch()
    time.sleep(600)


if __name__ == "__main__":
    assert "torch" not in sys.modules
    run.load_with_origins = hang
    run.main()
