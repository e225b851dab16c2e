"""Load the model of a finished run."""

from pathlib import Path
from typing import Any


def load_trained(output_dir: str | Path) -> tuple[Any, Any]:
    """The model in `final/`, in evaluation mode on the best device and on the base it was trained on, and its tokenizer."""
    raise NotImplementedError
