"""Turn a collator's batch, padded on either side or packed, back into its examples."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

IGNORE = -100

_READ = {"input_ids", "labels", "attention_mask", "position_ids"}
# What packing collators add. Each of these only restates the boundaries in position_ids.
_RESTATED = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}


class Unsupported(Exception):
    """The fast step would not give the stock step's result. The message says why, as a clause."""


@dataclass(frozen=True)
class Example:
    ids: np.ndarray
    labels: np.ndarray  # beside ids, unshifted. Nothing predicts the first one, and one more may follow the last id.

    @staticmethod
    def of(row: Mapping[str, Any]) -> "Example":
        return Example(np.asarray(row["input_ids"], np.int64), np.asarray(row["labels"], np.int64))

    @property
    def sources(self) -> np.ndarray:
        """The positions that predict a label."""
        return np.flatnonzero(self.labels[1:] != IGNORE)

    @property
    def targets(self) -> np.ndarray:
        return self.labels[self.sources + 1]

    @property
    def labelled(self) -> int:
        return len(self.sources)

    def trimmed(self) -> "Example":
        """Without the tokens after the last label, which no loss reads."""
        end = self.sources[-1] + 2
        return Example(self.ids[:end], self.labels[:end])


def unpack(batch: Any) -> list[Example]:
    if not isinstance(batch, Mapping) or batch.get("input_ids") is None or batch.get("labels") is None:
        raise Unsupported("a batch lacks input_ids or labels")
    present = {key for key, value in batch.items() if value is not None}
    if unknown := present - _READ - (_RESTATED if "position_ids" in present else set()):
        raise Unsupported(f"a batch has the unknown key {min(unknown)}")
    shape: Any = getattr(batch["input_ids"], "shape", ())
    for key in sorted(present & _READ):
        if not torch.is_tensor(batch[key]) or batch[key].ndim != 2 or batch[key].shape != shape:
            raise Unsupported(f"a batch's {key} is not a 2D tensor of the shape of input_ids")
    arrays = {key: batch[key].cpu().long().numpy() for key in present & _READ}
    return [e for row in range(shape[0]) for e in _unpack_row(**{key: a[row] for key, a in arrays.items()})]


def _unpack_row(
    input_ids: np.ndarray,
    labels: np.ndarray,
    attention_mask: np.ndarray | None = None,
    position_ids: np.ndarray | None = None,
) -> list[Example]:
    real = np.arange(len(input_ids)) if attention_mask is None else np.flatnonzero(attention_mask)
    if (labels != IGNORE).sum() != (labels[real] != IGNORE).sum():
        raise Unsupported("a batch has labels on its padding")
    if not len(real):
        return []
    if real[-1] - real[0] >= len(real) or (attention_mask is not None and attention_mask.max() > 1):
        raise Unsupported("a batch's attention_mask marks more than padding")
    ids, labels = input_ids[real], labels[real]
    if position_ids is None:
        return [Example(ids, labels)]
    positions = position_ids[real]
    if positions[0] != 0 or ((np.diff(positions) != 1) & (positions[1:] != 0)).any():
        raise Unsupported("a batch's position_ids do not count from 0 in each example")
    # As in stock, an example's first label is predicted by the last token of the one before.
    bounds = [*np.flatnonzero(positions == 0), len(ids)]
    return [Example(ids[start:end], labels[start : end + 1]) for start, end in pairwise(bounds)]
