"""Files and new folders that appear whole or not at all. `owned.py` decides what may be replaced."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yield a path that does not exist yet. What is made there becomes `path` if the block succeeds.

    It replaces a file, and fails on a folder that holds any.
    """
    path = Path(path)
    with drafted(path) as draft:
        yield draft
        for written in [*draft.rglob("*"), draft]:
            flush(written)
        draft.replace(path)
        flush(path.parent)


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A place beside `path`, for one writer at a time. Its name is fixed, so it clears what a killed writer left."""
    draft = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove(draft)
    try:
        yield draft
    finally:
        _remove(draft)


def write_text(path: str | Path, text: str) -> None:
    # A file name that is not UTF-8 comes out as escapes, which JSON reads back as that name.
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
