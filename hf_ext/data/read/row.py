"""A row as it was read, and the file that it came from."""

import gzip
import io
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import pyarrow as pa

from hf_ext.system.errors import UserError

MAX_ROW_CHARS = 16_000_000
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters. Split it."


class RowError(Exception):
    """What is wrong with a row and how to mend it. The caller knows where the row is."""


class Row(NamedTuple):
    place: str  # "train.jsonl line 7"
    values: dict[str, Any]
    size: int  # roughly, in characters
    piece: tuple[bool, bool] | None = None  # of a text file: whether it is the first piece, and the last


@dataclass
class OpenFile:
    name: str
    file: IO[bytes]

    def error(self, line: int, problem: object) -> UserError:
        return UserError(f"{self.name} line {line}: {problem}")

    def decoded(self) -> IO[str]:
        file: Any = self.file
        if self.name.lower().endswith(".gz"):
            file = gzip.GzipFile(fileobj=file)
        elif self.name.lower().endswith(".zst"):
            file = pa.CompressedInputStream(file, "zstd")
        # Bad bytes pass as surrogates, for `checked` to find: a decoding error would not know its line.
        return io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")

    def checked(self, text: str, line: int) -> str:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            line += text.count("\n", 0, error.start)
            raise self.error(line, "the text is not UTF-8. Save the file as UTF-8.") from None
        return text
