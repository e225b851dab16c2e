"""The flat row that is running now, for the layers that mix its tokens.

They reach it inside custom operators, so a compiled layer holds one opaque call whatever the row's layout.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from hf_ext.step.rows.microbatch import Layout

T = TypeVar("T")


@dataclass
class Row:
    layout: Layout
    device: torch.device
    keep: bool = False  # attention's probabilities and the scans' states, for the backward pass
    calls: list[str] = field(default_factory=list)  # what has mixed its tokens so far, for the probe
    tables: dict[Any, Any] = field(default_factory=dict)

    def table(self, make: Callable[..., T], *options: Any) -> T:
        """`make(layout, device, *options)`, made once for all layers, forward and backward."""
        if (make, options) not in self.tables:
            self.tables[make, options] = make(self.layout, self.device, *options)
        return self.tables[make, options]


# Not a context variable: CUDA's backward pass runs on a thread of its own.
_rows: list[Row] = []


@contextmanager
def running(row: Row) -> Iterator[None]:
    """Hold this around a micro-batch's forward and backward pass."""
    _rows.append(row)
    try:
        yield
    finally:
        _rows.pop()


def current_row() -> Row:
    return _rows[-1]


def compute_dtype(x: torch.Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype
