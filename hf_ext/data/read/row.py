"""A row as it was read, and the file that it came from."""

import gzip
import io
import json
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE, BOM_UTF32_BE, BOM_UTF32_LE
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import IO, Any, NamedTuple

import pyarrow as pa

from hf_ext.recipe.fields import Source
from hf_ext.system.errors import UserError

MAX_ROW_CHARS = 16_000_000
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters. Split it."
ROLE_KEYS = ("role", "from", "speaker", "author")  # An object with one of these may be a message, and not a row.
BOMS = {"utf-8-sig": BOM_UTF8, "utf-32": (BOM_UTF32_LE, BOM_UTF32_BE), "utf-16": (BOM_UTF16_LE, BOM_UTF16_BE)}


class RowError(Exception):
    """What is wrong with a row and how to mend it. The caller knows where the row is."""


class Row(NamedTuple):
    place: str  # "train.jsonl line 7"
    values: dict[str, Any]
    size: int  # roughly, in characters
    piece: tuple[bool, bool] | None = None  # of a text file: whether it is the first piece, and the last
    desirable: bool = True  # False for an answer that is marked as bad, or for the rejected one of a pair


class Guarded(io.RawIOBase):
    """A file whose every read is made by `guard`, which may check it or try it again."""

    def __init__(self, file: Any, guard: Callable[[Callable[[], int]], int]) -> None:
        self.file, self.guard = file, guard

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)

    def close(self) -> None:
        self.file.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        return self.guard(lambda: self.file.readinto(buffer))


@dataclass
class OpenFile:
    name: str
    open: Callable[[], IO[bytes]]
    source: Source

    def error(self, line: int, problem: object) -> UserError:
        return UserError(f"{self.name} line {line}: {problem}")

    @contextmanager
    def decoded(self) -> Iterator[IO[str]]:
        with self.open() as opened:
            file: Any = opened
            if self.name.lower().endswith(".gz"):
                file = gzip.GzipFile(fileobj=file)
            elif self.name.lower().endswith(".zst"):
                file = io.BufferedReader(pa.CompressedInputStream(file, "zstd"))
            start = file.peek(4)
            encoding = next((name for name, bom in BOMS.items() if start.startswith(bom)), self.source.encoding)
            if not encoding and b"\0" in start[:2]:  # UTF-16 of Latin letters is valid UTF-8.
                raise self.undecodable(1, "utf-16-le" if start[0] else "utf-16-be")
            # Bad bytes pass as surrogates, for `checked` to find: a decoding error would not know its line.
            yield io.TextIOWrapper(file, encoding=encoding or "utf-8", errors="surrogateescape")

    def checked(self, text: str, line: int) -> str:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.undecodable(line + text.count("\n", 0, error.start)) from None
        return text

    def undecodable(self, line: int, example: str = "cp1252") -> UserError:
        if self.source.encoding:
            return self.error(line, f'the text is not {self.source.encoding}. Correct "encoding".')
        advice = f"Save the file as UTF-8, or name its encoding, as in {source_with(self.source, encoding=example)}."
        return self.error(line, f"the text is not UTF-8. {advice}")


def source_with(source: Source, **keys: str) -> str:
    """The source with these keys set, as JSON to put in its place in the recipe."""
    own = {key.name: value for key in fields(source) if (value := getattr(source, key.name)) != key.default}
    return json.dumps(own | keys, ensure_ascii=False)
