"""Examples laid end to end in one row, with what they share at the start laid once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from hf_ext.step.rows.examples import IGNORE, Example
from hf_ext.step.rows.plan import shared_length

# Rows are filled up to a multiple of this, since matmul libraries build a kernel for each new shape.
TILE = 32
# The token that does so. The first is often the pad token, whose embedding of zeros gives Gemma 3n a gradient of NaN.
FILLER = 1


@dataclass(frozen=True)
class Layout:
    """Who attends to whom. The row is a prefix tree in depth-first order: i sees j when j <= i < reach[j]."""

    positions: np.ndarray  # [tokens]
    reach: np.ndarray  # [tokens]
    ends: np.ndarray  # [examples]: where each example's own tokens end
    paths: list[np.ndarray]  # for each example, where all its tokens lie, shared ones included
    parents: np.ndarray  # [tokens]: the token before each in its example, or -1


@dataclass(frozen=True)
class MicroBatch:
    input_ids: torch.Tensor  # [1, tokens]
    position_ids: torch.Tensor  # [1, tokens]
    sources: torch.Tensor  # [labels]: the position that predicts each label
    targets: torch.Tensor  # [labels]
    layout: Layout


def flatten(examples: Sequence[Example], device: torch.device, share: bool = False, tile: int = TILE) -> MicroBatch:
    ids: list[np.ndarray] = []
    paths: list[np.ndarray] = []
    size = 0
    for n, example in enumerate(examples):
        shared = shared_length(examples[n - 1].ids, example.ids) if share and n else 0
        ids.append(example.ids[shared:])
        own = np.arange(size, size + len(ids[-1]))
        paths.append(np.concatenate([paths[-1][:shared], own]) if shared else own)
        size += len(own)

    none = np.zeros(0, np.int64)
    sources = np.concatenate([none, *(p[e.sources] for p, e in zip(paths, examples, strict=True))])
    targets = np.concatenate([none, *(e.targets for e in examples)])

    if filler := (-size % tile if size else tile):
        ids.append(np.full(filler, FILLER))
        paths.append(np.arange(size, size + filler))
        size += filler
    positions, reach, parents = np.empty((3, size), np.int64)
    for path in paths:
        positions[path], reach[path], parents[path] = np.arange(len(path)), path[-1] + 1, np.append(-1, path[:-1])
    layout = Layout(positions, reach, np.array([path[-1] + 1 for path in paths]), paths, parents)
    row, where, sources, targets = (upload(a, device) for a in (np.concatenate(ids), positions, sources, targets))
    return MicroBatch(row[None], where[None], sources, targets, layout)


def padded(examples: Sequence[Example], device: torch.device, labels: bool = False) -> dict[str, torch.Tensor]:
    """The batch that the model's own forward pass takes."""
    columns = {"input_ids": [e.ids for e in examples], "attention_mask": [np.ones_like(e.ids) for e in examples]}
    columns |= {"labels": [e.labels for e in examples]} if labels else {}
    filling = {"input_ids": FILLER, "labels": IGNORE}
    return {
        name: pad_sequence([*map(torch.tensor, rows)], True, filling.get(name, 0)).to(device)
        for name, rows in columns.items()
    }


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy from ordinary memory would make the host wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
