"""A rank that says that it is ready, and then waits for its launcher to be killed."""

import os
import sys
import time
from pathlib import Path

from hf_ext.engines import follow_launcher

if __name__ == "__main__":
    follow_launcher()
    Path(sys.argv[-1], os.environ["RANK"]).touch()
    time.sleep(600)
