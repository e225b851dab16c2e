"""The model card."""

from pathlib import Path


def write_card(output_dir: str | Path) -> None:
    """Write README.md in `final/` and, if it exists, `merged/`, from the run's recipe and metrics."""
    raise NotImplementedError
