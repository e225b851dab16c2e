"""Turn the arguments of `hf_ext.train` into a recipe's layers, and the tables among them into files."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import datasets
import pandas as pd
import transformers
import xxhash
from filelock import FileLock

from hf_ext.answers.exam import scorer_name
from hf_ext.data.cache import cache_root
from hf_ext.data.read.in_memory import plain, plain_rows
from hf_ext.outputs import owned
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
        given = {key: plain(value, f"{where}: {key}") for key, value in values.items() if key not in REMARKS}
        return Layer(where, None, as_written(given))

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
    source["path"] = _write(name, plain_rows(name, table), cache_dir)
    return source if is_source else source["path"]


def _is_table(value: Any) -> bool:
    """A list of dicts is one, unless they are sources."""
    if not (isinstance(value, list | tuple) and value and isinstance(first := value[0], Mapping)):
        return isinstance(value, _TABLES)
    names_rows = "path" in first and (first.keys() <= SOURCE_KEYS.keys() or isinstance(first["path"], _TABLES))
    return not (names_rows or isinstance(first, _TABLES))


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
        file = entry / f"rows-{entry.name[:16]}" / f"{name}.jsonl"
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
