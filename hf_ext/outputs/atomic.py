"""Files and folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yield a path that does not exist yet. The file or folder made there replaces `path` if the block succeeds.

    For one writer at a time. The draft's name is fixed, so the next attempt clears what a killed one left.
    """
    path = Path(path)
    draft, old = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "old"))
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove(draft)
    if old.exists() and not path.exists():  # A kill fell between the two renames.
        old.rename(path)
    try:
        yield draft
        for written in [*draft.rglob("*"), draft]:
            flush(written)
        if path.is_dir():  # A rename cannot replace a folder that has files in it.
            _remove(old)
            path.rename(old)
        draft.replace(path)
        flush(path.parent)
        _remove(old)
    finally:
        _remove(draft)


def write_text(path: str | Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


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
