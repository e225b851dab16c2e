"""A local data file, which must stay as it was found for as long as it is read."""

import io
import os
from pathlib import Path
from typing import IO, Any

import xxhash

from hf_ext.system.errors import UserError


class LocalFile:
    def __init__(self, path: Path) -> None:
        self.path, self.stamp = path, _stamp(path.stat())

    def open(self) -> IO[bytes]:
        try:
            return io.BufferedReader(_Watched(self, io.FileIO(self.path)))
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from None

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


class _Watched(io.RawIOBase):
    """A write moves the file's times before its bytes, so a look after each read lets no new byte through."""

    def __init__(self, found: LocalFile, file: io.FileIO) -> None:
        self.found, self.file = found, file

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)

    def close(self) -> None:
        self.file.close()
        super().close()

    def readinto(self, buffer: Any) -> Any:
        count = self.file.readinto(buffer)
        if _stamp(os.fstat(self.file.fileno())) != self.found.stamp:
            raise UserError(f"{self.found.path} changed while it was being read. Run again once nothing writes to it.")
        return count


def _stamp(stat: os.stat_result) -> tuple[int, int, int]:
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
