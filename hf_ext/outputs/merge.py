"""Merge a run's adapter into its base."""

from pathlib import Path


def merge(output_dir: str | Path, base: str | None = None) -> Path:
    """Write `merged/` and add `merged_eval_loss` to metrics.json. `base` overrides the recipe's `merge_base`."""
    raise NotImplementedError
