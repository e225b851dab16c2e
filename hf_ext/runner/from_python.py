"""Turn the arguments of `hf_ext.train` into a recipe's layers, and the tables among them into files."""

import datetime
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import datasets
import numpy as np
import pandas as pd
import torch
import transformers
import xxhash
from filelock import FileLock

from hf_ext.answers.exam import scorer_name
from hf_ext.data.cache import cache_root
from hf_ext.outputs import owned, stored_rows
from hf_ext.recipe.fields import Source
from hf_ext.recipe.precedence import value_in
from hf_ext.recipe.reading import REMARKS, Layer, with_parents
from hf_ext.recipe.values import SOURCE_KEYS, as_written
from hf_ext.system.atomic import atomic
from hf_ext.system.console import say
from hf_ext.system.errors import UserError

# For each key that takes data, the splits that it prefers.
_SPLITS = {"dataset": ["train"], "eval_dataset": ["validation", "test", "train"]}
_TABLES = (pd.DataFrame, datasets.Dataset, datasets.DatasetDict)
_TEXT_LIKE = (datetime.date, datetime.time, datetime.timedelta, Decimal, UUID, os.PathLike, np.datetime64)


def python_layers(start: Any, keys: Mapping[str, Any]) -> list[Layer]:
    """`start` is a recipe's name, its path, its keys, or None. Text is taken as it is, `${...}` included."""
    given = {
        "the recipe": dict(start) if isinstance(start, Mapping) else {"extends": start},
        "hf_ext.train": dict(keys),
    }
    names = [name for values in given.values() if (name := values.pop("extends", None)) is not None]
    if names[1:] or not all(isinstance(name, str | os.PathLike) for name in names):
        raise UserError("hf_ext.train starts from one recipe: a name, a path or a dict. Give data as dataset=...")

    def layer(where: str, values: dict[str, Any]) -> Layer:
        values = values | ({"scorer": scorer_name(values["scorer"])} if callable(values.get("scorer")) else {})
        plain = {key: _plain(value, f"{where}: {key}") for key, value in values.items() if key not in REMARKS}
        return Layer(where, None, as_written(plain))

    settings = [layer(where, {k: v for k, v in values.items() if k not in _SPLITS}) for where, values in given.items()]
    layers = with_parents(os.fspath(names[0]) if names else None, settings)
    cache_dir = value_in(layers, "cache_dir")
    for values in given.values():
        values |= {key: _sources(key, values[key], cache_dir) for key in _SPLITS if key in values}
    return [*layers[: -len(given)], *(layer(where, values) for where, values in given.items())]


def score_function(start: Any, keys: Mapping[str, Any]) -> Any:
    """The scorer, if it is given as a function. The layers hold only its name."""
    scorer = {**(start if isinstance(start, Mapping) else {}), **keys}.get("scorer")
    return scorer if callable(scorer) else None


def check_callbacks(callbacks: Any) -> list[Any]:
    if not isinstance(callbacks, list | tuple | None):
        raise UserError("callbacks must be a list. Put a single one in brackets.")
    for callback in callbacks or ():
        if not issubclass(callback if isinstance(callback, type) else type(callback), transformers.TrainerCallback):
            raise UserError(f"callbacks holds a {type(callback).__name__}. Each must be a TrainerCallback.")
    return list(callbacks or ())


def _sources(key: str, value: Any, cache_dir: str | None) -> Any:
    """`value` with a file's path in the place of each table."""
    if not isinstance(value, list | tuple) or _is_table(value):
        return _source(key, key, value, cache_dir)
    return [_source(key, f"{key}_{n}" if value[1:] else key, entry, cache_dir) for n, entry in enumerate(value, 1)]


def _source(key: str, name: str, entry: Any, cache_dir: str | None) -> Any:
    if isinstance(entry, Source):
        entry = {field: value for field, value in vars(entry).items() if value is not None}
    is_source = isinstance(entry, Mapping) and not _is_table(entry)
    source = dict(entry) if is_source else {"path": entry}
    if isinstance(table := source.get("path"), datasets.IterableDataset | datasets.IterableDatasetDict):
        raise UserError(f"{key} is a stream, whose content cannot be known. Name its files, and set streaming=True.")
    if isinstance(table, str | os.PathLike) or entry is None:
        return entry
    if not _is_table(table):
        given = 'a dict without a "path"' if table is None else f"a {type(table).__name__}"
        raise UserError(f"{key} is {given}. Give a path, a DataFrame, a Dataset or a list of dicts.")
    if isinstance(table, datasets.DatasetDict):
        preferred = [split for split in _SPLITS[key] if split in table] or (list(table) if len(table) == 1 else [""])
        if (split := source.pop("split", preferred[0])) not in table:
            raise UserError(f"{key} has the splits {', '.join(table)}. Pass one of them.")
        if len(table) > 1:
            say(f'{key}: using the split "{split}", out of {", ".join(table)}.')
        table = table[split]
    source["path"] = _write(name, _rows(name, table), cache_dir)
    return source if is_source else source["path"]


def _is_table(value: Any) -> bool:
    """A list of dicts is one, unless they are sources."""
    if not (isinstance(value, list | tuple) and value and isinstance(first := value[0], Mapping)):
        return isinstance(value, _TABLES)
    names_rows = "path" in first and (first.keys() <= SOURCE_KEYS.keys() or isinstance(first["path"], _TABLES))
    return not (names_rows or isinstance(first, _TABLES))


def _rows(name: str, table: Any) -> Iterator[dict[str, Any]]:
    padded, narrow = set[str](), set[str]()
    if isinstance(table, pd.DataFrame):
        if table.columns.has_duplicates:
            raise UserError(f'{name} has two columns named "{table.columns[table.columns.duplicated()][0]}". Drop one.')
        columns, cells = table.columns, [column.array for _, column in table.items()]
        table = (dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True))
    elif isinstance(table, datasets.Dataset):
        padded = {column for column, kind in table.features.items() if "Json(" not in repr(kind)}
        narrow = {column for column, kind in table.features.items() if kind == datasets.Value("float32")}
        table = table if table.format["type"] == "custom" else table.with_format(None)
    for number, row in enumerate(table, 1):
        if not isinstance(row, Mapping):
            raise UserError(f"{name} row {number} is a {type(row).__name__}. Each row must be a dict.")
        row = {**row, **{key: np.float32(row[key]) for key in narrow if isinstance(row.get(key), float)}}
        yield {str(k): _plain(v, f'{name} row {number}: "{k}"', True, k in padded) for k, v in row.items()}


def _plain(value: Any, where: str, is_cell: bool = False, padded: bool = False) -> Any:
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
        return {str(k): _plain(v, where, is_cell, padded) for k, v in value.items() if not (padded and v is None)}
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return _plain(value.tolist(), where, is_cell, padded=True)
    if isinstance(value, list | tuple | set | frozenset):
        if set(map(type, value)) == {int} and isinstance(value, list):  # Token ids, by the million.
            return value
        items = [_plain(item, where, is_cell, padded) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=str)
    advice = "Drop that column, or turn it into text" if is_cell else "Give text, a number, a path, a list or a dict"
    raise UserError(f"{where} is a {type(value).__name__}, which cannot be recorded. {advice}.")


def _write(name: str, rows: Iterator[dict[str, Any]], cache_dir: str | None) -> str:
    """The same rows always get the same path, so their tokens are found in the cache."""
    root, digest = cache_root(cache_dir), xxhash.xxh3_128(name.encode())
    with tempfile.TemporaryFile(dir=root) as lines:
        for row in rows:
            lines.write(line := json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
            digest.update(line)
        if not lines.tell():
            raise UserError(f"{name} has no rows. Give it some.")
        entry = root / digest.hexdigest()
        file = entry / stored_rows.folder_name(entry.name) / f"{name}.jsonl"
        with FileLock(entry.with_suffix(".lock")):  # Ranks and the runs of a sweep share it.
            if file.name not in owned.written_files(file.parent):
                shutil.rmtree(entry, ignore_errors=True)
                with atomic(file.parent) as draft:
                    draft.mkdir()
                    lines.seek(0)
                    with (draft / file.name).open("wb") as copy:
                        shutil.copyfileobj(lines, copy)
                    owned.write_listing(draft, [file.name])
            os.utime(entry)  # The cache drops what has long been unused.
    return str(file)
