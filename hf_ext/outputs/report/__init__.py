"""report.html: one self-contained page about a run, or comparing several."""

import os
from collections.abc import Sequence
from pathlib import Path

from hf_ext.outputs.folder import OutputFolder


def write_report(output_dirs: Sequence[str | os.PathLike[str]], path: Path | None = None) -> Path:
    return path or OutputFolder(output_dirs[0]).report
