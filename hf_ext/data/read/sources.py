"""Which files a source means: a file, a folder, a glob or a Hub data set."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO

from hf_ext.data.read.dataset_card import Config, read_configs
from hf_ext.data.read.formats import KINDS, kind_of, read_rows
from hf_ext.data.read.hub_dataset import HubRepo
from hf_ext.data.read.local import LocalFile
from hf_ext.data.read.row import OpenFile, Row
from hf_ext.data.read.table import IsHeader
from hf_ext.data.read.written import without_written
from hf_ext.recipe.fields import Source
from hf_ext.system.errors import UserError

SPLIT_WORDS = {
    "train": ["train", "training"],
    "validation": ["validation", "valid", "val", "dev", "eval", "evaluation"],
    "test": ["test", "testing"],
}
NOT_DATA = re.compile(
    r"(^|/)(\.|__MACOSX/|(readme|license)(\.md|\.txt)?$|(dataset_infos?|dataset_dict|state)\.json$)", re.IGNORECASE
)
FORMATS = ", ".join(KINDS)


@dataclass(frozen=True)
class DataFile:
    name: str
    open: Callable[[], IO[bytes]]
    identity: str  # changes when the content does; of a local stream, when its size or one of its ends does
    stamp: object = None  # of a local file; changes whenever it is written to

    def rows(self, source: Source, is_header: IsHeader, notes: list[str]) -> Iterator[Row]:
        with self.open() as opened:
            yield from read_rows(OpenFile(self.name, opened), is_header, notes)


def find_files(
    source: Source, *, for_eval: bool, streaming: bool, cache_dir: str | None, root: Path, notes: list[str]
) -> list[DataFile]:
    path = Path(source.path).expanduser()
    if not path.exists() and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path) and not kind_of(source.path):
        repo = HubRepo.resolve(source.path, source.revision, cache_dir, root)
        card = repo.download("README.md") if "README.md" in repo.files else None
        names = _choose(source, list(repo.files), card, for_eval, notes)
        opener = repo.stream if streaming else lambda name: repo.download(name).open("rb")
        return [DataFile(f"{source.path}/{name}", partial(opener, name), repo.files[name]) for name in names]

    if source.revision:
        raise UserError(f'{source.path}: "revision" is for Hub data sets, and this is a local path. Remove it.')
    if path.is_file():
        if source.split or source.name:
            raise UserError(f'{source.path}: a single file has no "split" or "name". Remove the key.')
        if not kind_of(path.name):
            raise UserError(f"{source.path}: unknown file type. Save it as one of {FORMATS}.")
        folder, names = path.parent, [path.name]
    elif path.is_dir():
        folder, card = path, path / "README.md"
        listing = without_written(folder, _listing(folder), cache_dir)
        names = _choose(source, listing, card if card.is_file() else None, for_eval, notes)
    else:
        # The part of the pattern that exists is literal, so a folder may have brackets in its name.
        folder = next(parent for parent in path.parents if parent.is_dir())
        matches = glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)
        listing = without_written(folder, [name for name in matches if (folder / name).is_file()], cache_dir)
        names = _readable(source, listing, notes)
        if not names:
            raise UserError(f"{source.path}: no such file or folder, and no data file matches it as a pattern.")
        if source.split or source.name:
            names = _choose(source, names, None, for_eval, notes)
    files = {name: LocalFile(folder / name) for name in names}
    return [DataFile(shown_name(name), file.open, file.digest(streaming), file.stamp) for name, file in files.items()]


def shown_name(name: str) -> str:
    """A file's name, with any bytes that are not UTF-8 spelled out, so that it can be printed and logged."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _listing(folder: Path) -> list[str]:
    names = []
    for parent, _, files in os.walk(folder, followlinks=True):
        if {"state.json", "dataset_info.json"} <= set(files):
            # A save_to_disk folder also collects the cache-*.arrow files of whoever mapped over it.
            state = Path(parent, "state.json")
            try:
                files = [str(entry["filename"]) for entry in json.loads(state.read_bytes())["_data_files"]]
            except (ValueError, LookupError, TypeError):
                raise UserError(f"{state} does not list the saved data set's files. Save it again.") from None
        names += [Path(parent, file).relative_to(folder).as_posix() for file in files]
    return names


def _readable(source: Source, names: list[str], notes: list[str]) -> list[str]:
    if others := [name for name in names if not kind_of(name)]:
        more = f" and {len(others) - 1:,} more" if others[1:] else ""
        notes.append(f"{source.path}: not read, for its file type: {shown_name(min(others))}{more}.")
    return sorted(filter(kind_of, names))


def _choose(source: Source, listing: list[str], card: Path | None, for_eval: bool, notes: list[str]) -> list[str]:
    """The files of one configuration and split, by the data set's card or else by their names."""
    names = _readable(source, [name for name in listing if not NOT_DATA.search(name)], notes)
    if not names:
        raise UserError(f"{source.path} holds no data files ({FORMATS}).")
    if card and (configs := read_configs(card)):
        splits = _splits_by_card(_config(source, configs), names)
    else:
        if source.name:
            names = [name for name in names if source.name in name.split("/")[:-1]]
            if not names:
                raise UserError(f'{source.path} has no configuration or folder "{source.name}". Correct "name".')
        splits = _splits_by_name(names, source.split)
        if "dataset_dict.json" in listing:  # A saved DatasetDict keeps each split in a folder of its name.
            splits = {split: list(own) for split, own in groupby(names, lambda name: name.partition("/")[0])}
    defaults = ["validation", "test", "train"] if for_eval else ["train"]
    wanted = source.split or next((split for split in defaults if split in splits), None)
    if wanted is None and len(splits) == 1:
        (wanted,) = splits
    if not splits.get(wanted or ""):
        raise UserError(
            f'{source.path} has no files for the split "{wanted or defaults[0]}". Its splits: {", ".join(splits)}. '
            f'Name one, as in {{"path": "{source.path}", "split": "{next(iter(splits))}"}}.'
        )
    chosen = splits[wanted or ""]
    if not source.split and len(splits) > 1:
        notes.append(f'{source.path}: using the split "{wanted}", out of {", ".join(splits)}.')
    return chosen


def _config(source: Source, configs: dict[str, Config]) -> Config:
    marked = [name for name, config in configs.items() if config.default or len(configs) == 1]
    name = source.name or next(iter(marked), "default")
    if name not in configs:
        raise UserError(f'{source.path}: set "name" to one of its configurations: {", ".join(configs)}.')
    return configs[name]


def _splits_by_card(config: Config, names: list[str]) -> dict[str, list[str]]:
    def matching(patterns: list[str]) -> list[str]:
        full = [Path(config.folder, pattern).as_posix().replace("**/", "*") for pattern in patterns]
        return [name for name in names if any(fnmatch(name, pattern) for pattern in full)]

    if not config.splits:
        return _splits_by_name(matching(["*"]), None) or {"train": []}
    return {split: matching(patterns) for split, patterns in config.splits.items()}


def _splits_by_name(names: list[str], asked: str | None) -> dict[str, list[str]]:
    """A file whose path names no split is training data, so that none is passed over in silence."""
    words = {**({asked: [re.escape(asked)]} if asked else {}), **SPLIT_WORDS}
    splits: dict[str, list[str]] = {}
    for name in names:
        found = (
            split
            for split, spellings in words.items()
            if re.search(rf"(?<![a-z])({'|'.join(spellings)})(?![a-z])", name, re.IGNORECASE)
        )
        splits.setdefault(next(found, "train"), []).append(name)
    return splits
