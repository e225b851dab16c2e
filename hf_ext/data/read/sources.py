"""Which files a source means: a file, a folder, a glob or a Hub data set."""

import io
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from hf_ext.data.read.choice import FORMATS, Choice, shown_name
from hf_ext.data.read.formats import DOCUMENTS, kind_of, read_rows
from hf_ext.data.read.hub_dataset import HubRepo
from hf_ext.data.read.local import LocalFile, files_in, matches, without_written
from hf_ext.data.read.row import OpenFile, Row
from hf_ext.data.read.table import IsHeader
from hf_ext.recipe.fields import Source
from hf_ext.system.digest import key_of
from hf_ext.system.errors import UserError


@dataclass(frozen=True)
class DataFile:
    name: str
    open: Callable[[], IO[bytes]]
    # Changes when the content does (of a local stream, its size or one of its ends), or `encoding` or `sheet`.
    identity: str
    stamp: object = None  # of a local file; changes whenever it is written to

    def rows(self, source: Source, is_header: IsHeader, notes: list[str]) -> Iterator[Row]:
        return read_rows(OpenFile(self.name, self.open, source), is_header, notes)


def find_files(
    source: Source, *, for_eval: bool, streaming: bool, cache_dir: str | None, root: Path, notes: list[str]
) -> list[DataFile]:
    def identity(content: str) -> str:
        return key_of(content, source.encoding, source.sheet) if source.encoding or source.sheet else content

    try:
        io.TextIOWrapper(io.BytesIO(), source.encoding or "utf-8")
    except (LookupError, ValueError):
        raise UserError(
            f'{source.path}: "{source.encoding}" is no encoding. Use Python\'s name for it, such as cp1252 or gb18030.'
        ) from None
    path = Path(source.path).expanduser()
    if not path.exists() and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path) and not kind_of(source.path):
        repo = HubRepo.resolve(source.path, source.revision, cache_dir, root)
        choice = Choice(source, [name for name in repo.files if name != ".gitattributes"])
        choice.take_split(repo.download("README.md") if "README.md" in repo.files else None, for_eval)
        notes += choice.notes(most=5)
        opener = repo.stream if streaming else lambda name: repo.download(name).open("rb")
        return [
            DataFile(f"{source.path}/{name}", partial(opener, name), identity(repo.files[name]))
            for name in choice.names
        ]
    files = _local_files(source, path, for_eval, cache_dir, notes)
    return [
        DataFile(shown_name(name), file.open, identity(file.digest(streaming)), file.stamp)
        for name, file in files.items()
    ]


def _local_files(
    source: Source, path: Path, for_eval: bool, cache_dir: str | None, notes: list[str]
) -> dict[str, LocalFile]:
    if source.revision:
        raise UserError(f'{source.path}: "revision" is for Hub data sets, and this is a local path. Remove it.')
    if path.is_file():
        if source.split or source.name:
            raise UserError(f'{source.path}: a single file has no "split" or "name". Remove the key.')
        if not kind_of(path.name):
            raise UserError(f"{source.path}: unknown file type. Save it as one of {FORMATS}.")
        return {path.name: LocalFile(path)}
    if path.is_dir():
        folder, card = path, path / "README.md"
        names, leftovers = files_in(folder)
        choice = Choice(source, without_written(folder, names, cache_dir))
        choice.leave("as no part of the saved data set", leftovers.__contains__)
        choice.take_split(card if card.is_file() else None, for_eval)
    else:
        # The part of the pattern that exists is literal, so a folder may have brackets in its name.
        folder = next(parent for parent in path.parents if parent.is_dir())
        choice = Choice(source, without_written(folder, matches(folder, path.relative_to(folder)), cache_dir))
        if not choice.names:
            raise UserError(f"{source.path}: no such file or folder, and no data file matches it as a pattern.")
        if source.split or source.name:
            choice.take_split(None, for_eval)
        else:
            choice.take_all(for_eval)
    pages = [name for name in choice.names if kind_of(name) in DOCUMENTS]
    if len(empty := {name for name in pages if not (folder / name).stat().st_size}) < len(choice.names):
        choice.leave("as empty", empty.__contains__)
    first = {os.path.realpath(folder / name): name for name in reversed(choice.names)}
    once = set(first.values())
    choice.leave("as another name of a file that is", lambda name: name not in once)
    notes += choice.notes(most=100)
    return {name: LocalFile(folder / name) for name in choice.names}
