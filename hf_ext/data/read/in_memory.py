"""Rows from a DataFrame, a Dataset or a list of dicts, with values as JSON holds them."""

import datetime
import os
from collections.abc import Iterator, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import datasets
import numpy as np
import pandas as pd
import torch

from hf_ext.system.errors import UserError

_TEXT_LIKE = (datetime.date, datetime.time, datetime.timedelta, Decimal, UUID, os.PathLike, np.datetime64)


def plain_rows(name: str, table: Any) -> Iterator[dict[str, Any]]:
    padded, narrow, classes = set[str](), set[str](), dict[str, Any]()
    if isinstance(table, pd.DataFrame):
        if table.columns.has_duplicates:
            raise UserError(f'{name} has two columns named "{table.columns[table.columns.duplicated()][0]}". Drop one.')
        columns, cells = table.columns, [column.array for _, column in table.items()]
        table = (dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True))
    elif isinstance(table, datasets.Dataset):
        padded = {column for column, kind in table.features.items() if "Json(" not in repr(kind)}
        narrow = {column for column, kind in table.features.items() if kind == datasets.Value("float32")}
        classes = {column: kind for column, kind in table.features.items() if isinstance(kind, datasets.ClassLabel)}
        table = table if table.format["type"] == "custom" else table.with_format(None)
    for number, row in enumerate(table, 1):
        if not isinstance(row, Mapping):
            raise UserError(f"{name} row {number} is a {type(row).__name__}. Each row must be a dict.")
        row = {**row, **{key: np.float32(row[key]) for key in narrow if isinstance(row.get(key), float)}}
        # A test set marks a row without a label as -1.
        row |= {
            key: kind.int2str(row[key]) if row[key] >= 0 else None
            for key, kind in classes.items()
            if type(row.get(key)) is int
        }
        yield {str(k): plain(v, f'{name} row {number}: "{k}"', True, k in padded) for k, v in row.items()}


def plain(value: Any, where: str, is_cell: bool = False, padded: bool = False) -> Any:
    """As JSON holds it. Arrow has `padded` each dict with the keys of all the others, and pandas keeps its arrays."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, np.floating):
        value = float(str(value))  # Widened directly, a float32 0.1 is 0.10000000149011612.
    if is_cell and pd.api.types.is_scalar(value) and pd.isna(value):
        return None
    if isinstance(value, str | int | float | None):
        return str(value) if isinstance(value, str) else value
    if isinstance(value, _TEXT_LIKE):
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Mapping):
        return {str(k): plain(v, where, is_cell, padded) for k, v in value.items() if not (padded and v is None)}
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return plain(value.tolist(), where, is_cell, padded=True)
    if isinstance(value, list | tuple | set | frozenset):
        if set(map(type, value)) == {int} and isinstance(value, list):  # Token ids, by the million.
            return value
        items = [plain(item, where, is_cell, padded) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=str)
    advice = "Drop that column, or turn it into text" if is_cell else "Give text, a number, a path, a list or a dict"
    raise UserError(f"{where} is a {type(value).__name__}, which cannot be recorded. {advice}.")
