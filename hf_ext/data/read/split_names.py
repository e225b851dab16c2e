"""The split that a file is named for."""

import re
from pathlib import PurePosixPath

from hf_ext.data.read.formats import DOCUMENTS, kind_of

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}
FILLERS = {"data", "dataset", "set", "sets", "split", "part", "shard", "of", "v"}
Words = tuple[str, ...]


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
