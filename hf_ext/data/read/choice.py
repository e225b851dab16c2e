"""Which of a data set's files are read, by its card or by their names, and why each of the others is not."""

import os
import posixpath
import re
import uuid
from collections.abc import Callable
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import fsspec
import yaml
from datasets.data_files import contains_wildcards, resolve_pattern, sanitize_patterns
from datasets.utils.metadata import MetadataConfigs
from huggingface_hub import metadata_load

from hf_ext.data.read.formats import DOCUMENTS, KINDS, kind_of
from hf_ext.data.read.row import source_with
from hf_ext.recipe.fields import Source
from hf_ext.system.errors import UserError

FORMATS = ", ".join(KINDS)
HIDDEN = re.compile(r"(.*?/)??(\.[^/]+/?|__MACOSX/)")
LOCK_FILE = re.compile(r"(.*/)?~\$[^/]*$")  # Excel's, while a workbook is open
RECORD = re.compile(r"(?i)(.*/)?(dataset_infos?|dataset_dict)\.json$")
ABOUT = re.compile(r"(README|LICENSE)(\.md|\.txt)?$")
SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}
FILLERS = {"data", "dataset", "set", "sets", "split", "part", "shard", "of", "v"}
Words = tuple[str, ...]


class Choice:
    def __init__(self, source: Source, listing: list[str]) -> None:
        self.source, self.listing, self.names = source, set(listing), sorted(listing)
        self.left: dict[str, list[str]] = {}
        self.remarks: list[str] = []

    def leave(self, why: str, is_left: Callable[[str], object]) -> None:
        left = set(filter(is_left, self.names))
        self.left.setdefault(why, []).extend(sorted(left))
        self.names = [name for name in self.names if name not in left]

    def notes(self, most: int) -> list[str]:
        left = [f"not read, {why}: {_listed(names, most)}" for why, names in self.left.items() if names]
        return [f"{self.source.path}: {line}." for line in self.remarks + left]

    def take_all(self, for_eval: bool) -> None:
        """A glob means what it matches."""
        self._keep_readable()
        splits = splits_by_name(self.names, None, "")
        if not for_eval and splits.pop("train", []) and splits:
            held = _listed([name for names in splits.values() for name in names], 100)
            self.remarks.append(
                f"trains on {held} too. To leave those out, use {source_with(self.source, split='train')}"
            )

    def take_split(self, card: Path | None, for_eval: bool) -> None:
        """The files of one configuration and split, by the data set's card or else by their names."""
        source = self.source
        config = read_config(card, source) if card else None
        if card and config:
            patterns = config.splits[self._split(list(config.splits), for_eval)] if config.splits else ["**"]
            found = resolve(card, config.folder, patterns, self.names) if self.names else set()
            if not found:
                raise UserError(f"{source.path} has no files for the split: none matches {patterns} of its card.")
            self.names = [name for name in self.names if name != card.name]
            self.leave("as its card says", lambda name: name not in found)
        else:
            self.leave("as hidden", HIDDEN.match)
            if source.name:
                self.leave("as outside the configuration", lambda name: source.name not in name.split("/")[:-1])
                if not self.names:
                    raise UserError(f'{source.path} has no configuration or folder "{source.name}". Correct "name".')
        self._leave_descriptions()
        self._keep_readable()
        if config and config.splits:
            return
        splits = splits_by_name(self.names, source.split, config.folder if config else source.name or "")
        if "dataset_dict.json" in self.listing:  # A saved DatasetDict keeps each split in a folder of its name.
            splits = {split: list(own) for split, own in groupby(self.names, lambda name: name.partition("/")[0])}
        chosen = set(splits[self._split(list(splits), for_eval)])
        self.leave("as named for another split", lambda name: name not in chosen)

    def _leave_descriptions(self) -> None:

        why = "as a description of the data"
        states = {name.replace("dataset_info.json", "state.json") for name in self.listing if RECORD.match(name)}
        self.leave(why, lambda name: RECORD.match(name) or name in states)
        # Among documents, license.txt and guide/README.md are pages like any other.
        if self._has_rows():
            self.leave(why, lambda name: re.match(ABOUT.pattern, Path(name).name, re.IGNORECASE))
        self.leave(why, ABOUT.match)

    def _has_rows(self) -> bool:
        return any(kind_of(name) not in (None, *DOCUMENTS) and not LOCK_FILE.match(name) for name in self.names)

    def _keep_readable(self) -> None:
        self.leave("for its file type", lambda name: not kind_of(name) or LOCK_FILE.match(name))
        if self._has_rows():
            self.leave("as Markdown among files of rows", lambda name: kind_of(name) == "markdown")
        if not self.names:
            raise UserError(" ".join([f"{self.source.path} holds no data files ({FORMATS}).", *self.notes(5)]))

    def _split(self, splits: list[str], for_eval: bool) -> str:
        source = self.source
        defaults = ["validation", "test", "train"] if for_eval else ["train"]
        # An only split will do under any name, unless that name holds it out.
        defaults += splits if len(splits) == 1 and splits[0] not in ("validation", "test") else []
        wanted = source.split or next((split for split in defaults if split in splits), defaults[0])
        if wanted not in splits:
            raise UserError(
                f'{source.path} has no files for the split "{wanted}". Its splits: {", ".join(splits)}. '
                f"Name one, as in {source_with(source, split=splits[0])}."
            )
        if not source.split and len(splits) > 1:
            self.remarks.append(f'using the split "{wanted}", out of {", ".join(splits)}')
        return wanted


def shown_name(name: str) -> str:
    """A file's name, with any bytes that are not UTF-8 spelled out, so that it can be printed and logged."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _listed(names: list[str], most: int) -> str:
    """A hidden folder, such as .git/, stands for its files."""
    names = list(dict.fromkeys(hidden[0] if (hidden := HIDDEN.match(name)) else name for name in names))
    return shown_name(", ".join(names[:most])) + (f" and {len(names) - most:,} more" if names[most:] else "")


def splits_by_name(names: list[str], asked: str | None, config: str) -> dict[str, list[str]]:
    """A file whose path names no split is training data. The folders of its `config` name none."""
    paths = {name: [_words(part) for part in _parts(name) if part not in config.split("/")] for name in names}
    titles = {words for path in paths.values() for words in path}
    trained = {_subject(words) for words in titles if _split_in(words) == "train"}

    def named_for(words: Words, document: bool, in_train: bool) -> str | None:
        """A document's name is a title, in which "test" may be any word. A table's name seldom is."""
        if not (split := _split_in(words)) or not (subject := _subject(words)):
            return split
        first, last = words[0] in SPLITS, words[-1] in SPLITS
        if subject in trained or (last and subject in titles):  # "faq_test", beside "faq_train" or "faq"
            return split
        if document:
            return split if (first or last) and ("train",) in titles and not in_train else None
        return split if first or last or (trained and not in_train) else None

    splits: dict[str, list[str]] = {}
    for name, path in paths.items():
        found = [named_for(words, kind_of(name) in DOCUMENTS, "train" in map(_split_in, path)) for words in path]
        split = next((split for split in reversed(found) if split not in (None, "train")), None)
        if asked and asked not in SPLITS.values() and re.search(rf"(?i)(?<![a-z]){re.escape(asked)}(?![a-z])", name):
            split = asked
        splits.setdefault(split or "train", []).append(name)
    return splits


def _parts(name: str) -> tuple[str, ...]:
    return PurePosixPath(re.sub(r"(?i)(-\d{5}-of-\d{5}[-\w]*)?\.\w+(\.gz|\.zst)?$", "", name)).parts


def _words(part: str) -> Words:
    """Of "testSet_v2" and of "testset", the one word "test"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?i:(?=(data)?sets?\b|data\b))", " ", part.replace("_", " ")).lower()
    return tuple(word for word in re.findall(r"[^\W\d]+", spaced) if word not in FILLERS)


def _split_in(words: Words) -> str | None:
    return next((split for word, split in SPLITS.items() if word in words), None)


def _subject(words: Words) -> Words:
    return tuple(word for word in words if word not in SPLITS)


class Config(NamedTuple):
    folder: str
    splits: dict[str, list[str]]  # each with its patterns; empty if the card leaves that to the files' names


def read_config(card: Path, source: Source) -> Config | None:
    """The configuration that the source names, or else the card's default. None if the card declares none."""
    try:
        configs = MetadataConfigs.from_dataset_card_data(metadata_load(card) or {})
        own = {str(name): config for name, config in configs.items()}
        if (config := own.get(source.name or str(configs.get_default_config_name()))) is not None:
            return Config(str(config.get("data_dir") or ""), sanitize_patterns(config.get("data_files") or {}))
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        problem = str(error).strip().partition("Examples of")[0]
        raise UserError(
            f"{card} is no valid data set card ({' '.join(problem.split())}). Mend it or move it."
        ) from None
    if own:
        raise UserError(f'{source.path}: set "name" to one of its configurations: {", ".join(own)}.')
    return None


def resolve(card: Path, folder: str, patterns: list[str], names: list[str]) -> set[str]:
    """`datasets` is shown the names alone, so it asks the Hub nothing, and no pattern leads out of the data set."""
    memory, root, found = fsspec.filesystem("memory"), f"/{uuid.uuid4().hex}/", set()
    memory.pipe({root + name: b"" for name in names})
    try:
        for pattern in map(str, patterns):
            inside = posixpath.normpath(f"/{folder}/{pattern}").lstrip("/").replace(":", "[:]")  # never a URL
            try:
                found |= {url.partition(root)[2] for url in resolve_pattern(inside, f"memory://{root}")}
            except (FileNotFoundError, ValueError) as error:
                if isinstance(error, ValueError) or not contains_wildcards(pattern):
                    problem = error if isinstance(error, ValueError) else "no such file in the data set"
                    raise UserError(f'{card}: "{pattern}": {problem}. Mend the card or move it.') from None
    finally:
        memory.rm(root, recursive=True)
    return found
