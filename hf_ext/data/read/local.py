"""Local data files: finding them, and seeing that each stays as it was found for as long as it is read."""

import glob
import io
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO

import xxhash
from fsspec.utils import glob_translate

from hf_ext.data.read.row import Guarded
from hf_ext.system.errors import UserError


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
