"""A recipe's data settings in, training and evaluation examples out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_ext.data.summary import DataSummary


@dataclass(frozen=True, kw_only=True)
class PreparedData:
    """Rows hold `input_ids`, `labels` (unshifted; -100 where nothing is trained) and `length`."""

    train: Any  # a datasets.Dataset in source order; with `streaming`, a Stream: iterable, without a length
    eval: dict[str, Any]  # a datasets.Dataset for each source's name; empty when nothing is held out
    fingerprint: str  # changes when the examples do
    summary: DataSummary
    stop_token_ids: list[int]  # the tokens that end a trained answer
    trained_special_ids: list[int]  # special tokens that the template or the labels use


def prepare_data(data: Any, tokenizer: Any, *, max_length: int, seed: int, cache_dir: str | None) -> PreparedData:
    """Install the chosen template on `tokenizer`, and tokenize. Every process may call this; it uses no collective."""
    raise NotImplementedError


def dump_examples(prepared: PreparedData, path: str | Path) -> int:
    """Write each training example as a JSON line, in source order, and return how many there are."""
    raise NotImplementedError
