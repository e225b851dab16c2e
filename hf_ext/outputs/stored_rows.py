"""Rows that were given in Python. Each table is one file in a listed folder, which is named after its content.

The folder is made in the cache, before the run's own is known, and is then copied into that.
"""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from hf_ext.outputs import owned
from hf_ext.system.atomic import atomic

_FOLDER = re.compile(r"rows-[0-9a-f]{16}")


def folder_name(digest: str) -> str:
    return f"rows-{digest[:16]}"


def stored_name(path: str) -> Path | None:
    """For a file of such rows, its place within a run's folder."""
    file = Path(path)
    return Path(file.parent.name, file.name) if _FOLDER.fullmatch(file.parent.name) else None


def keep_only(run: Path, paths: Iterable[str]) -> None:
    """Of a recipe's data, copy such rows into the run's folder, and delete those that it no longer names."""
    wanted = {run / name: Path(path) for path in paths if (name := stored_name(path))}
    for target, source in wanted.items():
        if target.resolve() == source.resolve() or target.name in owned.written_files(target.parent):
            continue
        if target.parent.exists():  # The user has edited it.
            owned.move_aside(target.parent, target.parent.name)
        with atomic(target.parent) as draft:
            draft.mkdir()
            shutil.copyfile(source, draft / target.name)
            owned.write_listing(draft, [target.name])
    for folder in set(run.glob("rows-*")) - {target.parent for target in wanted}:
        if _FOLDER.fullmatch(folder.name) and owned.read_listing(folder):
            owned.remove_folder(folder)
