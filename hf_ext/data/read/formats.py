"""Rows from one file, with their text as written.

`datasets.load_dataset` infers types, which turns "007" into 7 and "NA" into None, so JSON and CSV are parsed here.
"""

import re
import zlib
from collections.abc import Iterator
from pathlib import PurePath

import pyarrow as pa

from hf_ext.data.read.arrow import arrow_rows
from hf_ext.data.read.json_rows import json_rows
from hf_ext.data.read.row import OpenFile, Row
from hf_ext.data.read.table import IsHeader, table_rows
from hf_ext.system.errors import UserError

TEXT_PIECE_CHARS = 2_000_000
KINDS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "table"),
    **dict.fromkeys([".txt", ".text"], "text"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}


def kind_of(name: str) -> str | None:
    return KINDS.get(PurePath(re.sub(r"\.(gz|zst)$", "", name.lower())).suffix)


def read_rows(source: OpenFile, is_header: IsHeader, notes: list[str]) -> Iterator[Row]:
    match kind := kind_of(source.name):
        case "json":
            rows = json_rows(source)
        case "table":
            rows = table_rows(source, is_header, notes)
        case "text":
            rows = _text_rows(source)
        case _:
            rows = arrow_rows(source, parquet=kind == "parquet")
    try:
        if (first := next(rows, None)) is None:
            raise source.error(1, "the file has no rows.")
        yield first
        yield from rows
    except (pa.ArrowException, OSError, zlib.error, EOFError, OverflowError) as error:
        raise UserError(
            f"{source.name}: the file is unreadable, damaged, or not what its name says ({error})."
        ) from None


def _text_rows(source: OpenFile) -> Iterator[Row]:
    """The file is one document, handed on in pieces so that it need not fit in memory."""
    file, line, first = source.decoded(), 1, True
    text = file.read(TEXT_PIECE_CHARS)
    while text:
        more = file.read(TEXT_PIECE_CHARS)
        if first and not more and not text.strip():
            return
        # No tokenizer joins a word to the space that follows it.
        word_end = re.search(r"\S(?= \S)", more[:10_000])
        cut = word_end.end() if word_end else 0
        piece, text = text + more[:cut], more[cut:]
        yield Row(f"{source.name} line {line}", {"text": source.checked(piece, line)}, len(piece), (first, not text))
        line, first = line + piece.count("\n"), False
