"""Write the trained model as a folder that loads without hf_ext."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any


def export_final(trainer: Any, tokenizer: Any, folder: str | Path, stop_token_ids: Iterable[int] = ()) -> None:
    """Every rank calls this. `folder` appears only once it has been read back and found equal to the model."""
    raise NotImplementedError
