"""Local data files: finding them, and seeing that each stays as it was found for as long as it is read."""

import glob
import io
import json
import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path, PurePath
from typing import IO

import xxhash
from fsspec.utils import glob_translate

from hf_ext.data.read.row import Guarded
from hf_ext.outputs import owned
from hf_ext.outputs.checkpoints import Checkpoint
from hf_ext.outputs.folder import OutputFolder
from hf_ext.system.errors import UserError

_IN_A_RUN = re.compile(
    r"(run|recipe|metrics|trainer_state|samples)\.json|report\.html|hub_upload|\.lock|\.saving"
    r"|\.?(final|merged|checkpoint-\d+|rows-[0-9a-f]{16})(-kept(-[-\w]+)?|\.old|\.partial)?"
)
# Trackers' files, a token cache and a model cache.
_ANYWHERE = re.compile(
    r"(^|/)(events\.out\.tfevents\.|wandb/((offline-)?run-\d{8}_|latest-run/|debug[-\w]*\.log$)"
    r"|hf_ext/\.?(hub-)?[0-9a-f]{32}|models--[^/]+/(blobs|refs|snapshots|trees)/|CACHEDIR\.TAG$)"
)


def files_in(folder: Path) -> tuple[list[str], set[str]]:
    """Every file under a folder, and those of them that lie in a saved data set without being its rows."""
    names, leftovers, followed = [], set(), set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        here, prefix = Path(parent).resolve(), Path(parent).relative_to(folder)
        folders.sort()
        for link in [name for name in folders if (here / name).is_symlink()]:
            target = (here / link).resolve()
            if target in followed or here.is_relative_to(target) or folder.resolve().is_relative_to(target):
                folders.remove(link)
                files.append(link)  # to be named as not read
            followed.add(target)
        names += [(prefix / file).as_posix() for file in files]
        if {"state.json", "dataset_info.json"} <= set(files):
            # A save_to_disk folder also collects the cache-*.arrow files of whoever mapped over it.
            state = Path(parent, "state.json")
            try:
                own = {str(entry["filename"]) for entry in json.loads(state.read_bytes())["_data_files"]}
            except (ValueError, LookupError, TypeError):
                raise UserError(f"{state} does not list the saved data set's files. Save it again.") from None
            names += [(prefix / file).as_posix() for file in own.difference(files)]  # A lost shard must be missed.
            leftovers |= {(prefix / file).as_posix() for file in files if file not in own}
    return names, leftovers


def matches(folder: Path, pattern: Path) -> list[str]:
    if "**" in pattern.parts:  # glob would follow links round in circles.
        parts = [part if part == "**" else re.sub(r"\*+", "*", part) for part in pattern.parts]
        regex, dots = re.compile(glob_translate("/".join(parts))), f"/{pattern}".count("/.")
        names = [name for name in files_in(folder)[0] if regex.match(name) and f"/{name}".count("/.") == dots]
    else:
        names = glob.glob(str(pattern), root_dir=folder)
    return [name for name in names if (folder / name).is_file()]


class LocalFile:
    def __init__(self, path: Path) -> None:
        self.path, self.stamp = path, _stamp(path.stat())

    def open(self) -> IO[bytes]:
        try:
            file = io.FileIO(self.path)
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from None

        def watched(read: Callable[[], int]) -> int:
            """A write moves the file's times before its bytes, so a look after each read lets no new byte through."""
            count = read()
            if _stamp(os.fstat(file.fileno())) != self.stamp:
                raise UserError(f"{self.path} changed while it was being read. Run again once nothing writes to it.")
            return count

        return io.BufferedReader(Guarded(file, watched))

    def digest(self, streaming: bool) -> str:
        """A hash of the content; for a stream, which may take hours to read, of its size and its two ends."""
        size = self.stamp[0]
        digest = xxhash.xxh3_128(str(size).encode())
        with self.open() as file:
            while block := file.read(1 << 20):
                digest.update(block)
                if streaming:
                    file.seek(max(file.tell(), size - (1 << 20)))
        return digest.hexdigest()


def _stamp(stat: os.stat_result) -> tuple[int, int, int]:
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def without_written(folder: Path, names: list[str], cache_dir: str | None) -> list[str]:
    """Of the files under `folder`, the user's. What hf_ext itself has written there is never data."""
    downloads = Path(cache_dir).expanduser().resolve() if cache_dir else None

    @cache
    def is_run(path: PurePath) -> bool:
        return OutputFolder(folder / path).is_run()

    @cache
    def listed(path: PurePath) -> dict[str, str]:
        return owned.read_listing((folder / path).resolve()).get("checksums", {})

    @cache
    def is_written(path: PurePath) -> bool:
        """A model or a checkpoint is known by its own list of files, even when it has left its run's folder."""
        if path == path.parent:
            return False
        if is_written(path.parent) or path.name in listed(path.parent):
            return True
        if path.name.startswith("datasets--"):
            return (folder / path.parent).resolve() == downloads
        if _IN_A_RUN.fullmatch(path.name) and is_run(path.parent):
            return True
        return is_run(path) and bool(Checkpoint(folder / path).manifest)

    return [name for name in names if not (_ANYWHERE.search(name) or is_written(PurePath(name)))]
