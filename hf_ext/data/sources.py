"""Which files a source means: a file, a folder, a glob or a Hub data set."""

import glob
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import xxhash
import yaml
from huggingface_hub import metadata_load

from hf_ext.data.hub import HubRepo
from hf_ext.data.readers import KINDS, kind_of
from hf_ext.errors import UserError
from hf_ext.recipe.arguments import Source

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
    identity: str  # changes when the content does


def find_files(
    source: Source, *, for_eval: bool, streaming: bool, cache_dir: str | None, root: Path, notes: list[str]
) -> list[DataFile]:
    path = Path(source.path).expanduser()
    if not path.exists() and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path) and not kind_of(source.path):
        repo = HubRepo.resolve(source.path, source.revision, cache_dir, root)
        card = repo.download("README.md") if "README.md" in repo.files else None
        names = _choose(source, list(repo.files), card, for_eval, notes)
        opener = repo.stream if streaming else lambda name: _open(repo.download(name))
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
        names = _choose(source, _listing(folder), card if card.is_file() else None, for_eval, notes)
    else:
        # The part of the pattern that exists is literal, so a folder may have brackets in its name.
        folder = next(parent for parent in path.parents if parent.is_dir())
        matches = glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)
        names = _readable(source, [name for name in matches if (folder / name).is_file()], notes)
        if not names:
            raise UserError(f"{source.path}: no such file or folder, and no data file matches it as a pattern.")
        if source.split or source.name:
            names = _choose(source, names, None, for_eval, notes)
    return [DataFile(name, partial(_open, folder / name), _digest(folder / name, streaming)) for name in names]


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


def _listing(folder: Path) -> list[str]:
    names = []
    for parent, _, files in os.walk(folder, followlinks=True):
        if {"state.json", "dataset_info.json"} <= set(files):
            # A save_to_disk folder also collects the cache-*.arrow files of whoever mapped over it.
            state = json.loads(Path(parent, "state.json").read_bytes())
            files = [entry["filename"] for entry in state["_data_files"]]
        names += [Path(parent, file).relative_to(folder).as_posix() for file in files]
    return names


def _readable(source: Source, names: list[str], notes: list[str]) -> list[str]:
    if others := [name for name in names if not kind_of(name)]:
        more = f" and {len(others) - 1:,} more" if others[1:] else ""
        notes.append(f"{source.path}: not read, for its file type: {min(others)}{more}.")
    return sorted(filter(kind_of, names))


def _choose(source: Source, listing: list[str], card: Path | None, for_eval: bool, notes: list[str]) -> list[str]:
    """The files of one configuration and split, by the data set's card or else by their names."""
    names = _readable(source, [name for name in listing if not NOT_DATA.search(name)], notes)
    if not names:
        raise UserError(f"{source.path} holds no data files ({FORMATS}).")
    try:
        configs = ((metadata_load(card) if card else None) or {}).get("configs")
    except (yaml.YAMLError, ValueError):
        raise UserError(f"{card} must be UTF-8, with valid YAML in any opening --- block. Mend or move it.") from None
    if configs:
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


def _config(source: Source, configs: list[dict[str, Any]]) -> dict[str, Any]:
    by_name = {config["config_name"]: config for config in configs}
    marked = [name for name, config in by_name.items() if config.get("default") or len(by_name) == 1]
    name = source.name or next(iter(marked), "default")
    if name not in by_name:
        raise UserError(f'{source.path}: set "name" to one of its configurations: {", ".join(by_name)}.')
    return by_name[name]


def _splits_by_card(config: dict[str, Any], names: list[str]) -> dict[str, list[str]]:
    def matching(patterns: str | list[str]) -> list[str]:
        patterns = [patterns] if isinstance(patterns, str) else patterns
        full = [Path(config.get("data_dir", ""), pattern).as_posix().replace("**/", "*") for pattern in patterns]
        return [name for name in names if any(fnmatch(name, pattern) for pattern in full)]

    entries = config.get("data_files")
    if not entries:
        return _splits_by_name(matching("*"), None)
    if isinstance(entries[0], dict):
        return {entry["split"]: matching(entry["path"]) for entry in entries}
    return {"train": matching(entries)}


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


def _digest(path: Path, streaming: bool) -> str:
    """A hash of the content; for a stream, which may take hours to read, of its size and its two ends."""
    size = path.stat().st_size
    digest = xxhash.xxh3_128(str(size).encode())
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
            if streaming:
                file.seek(max(file.tell(), size - (1 << 20)))
    return digest.hexdigest()
