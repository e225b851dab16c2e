"""Rows from one file, with their text as written.

`datasets.load_dataset` infers types, which turns "007" into 7 and "NA" into None, so JSON and CSV are parsed here.
"""

import itertools
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import PurePath
from typing import IO, Any
from zipfile import BadZipFile

import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError

from hf_ext.data.read.json_rows import json_rows
from hf_ext.data.read.row import ROLE_KEYS, OpenFile, Row
from hf_ext.data.read.table import IsHeader, is_table, table_rows
from hf_ext.data.read.workbook import workbook_rows
from hf_ext.system.errors import UserError

TEXT_PIECE_CHARS = 2_000_000
KINDS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "table"),
    **dict.fromkeys([".txt", ".text"], "text"),
    **dict.fromkeys([".md", ".markdown"], "markdown"),
    **dict.fromkeys([".xlsx", ".xlsm"], "workbook"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
DOCUMENTS = ("text", "markdown")
WRAPPERS = ("data", "dataset", "rows", "records", "examples", "samples", "items", "train")
DAMAGE = (OSError, EOFError, OverflowError, UnicodeError, zlib.error, BadZipFile, pa.ArrowException, CalamineError)


def kind_of(name: str) -> str | None:
    return KINDS.get(PurePath(re.sub(r"\.(gz|zst)$", "", name.lower())).suffix)


def read_rows(source: OpenFile, is_header: IsHeader, notes: list[str]) -> Iterator[Row]:
    kind = kind_of(source.name)
    file: Any
    try:
        kind = _kind_of_text(source, is_header) if kind == "text" else kind
        with source.decoded() if kind in ("json", "table", *DOCUMENTS) else source.open() as file:
            match kind:
                case "json":
                    rows = _unwrapped(json_rows(source, file), is_header)
                case "table":
                    rows = table_rows(source, file, is_header, notes)
                case "workbook":
                    rows = workbook_rows(source, file, is_header, notes)
                case "parquet" | "arrow":
                    rows = arrow_rows(source, file, parquet=kind == "parquet")
                case _:
                    rows = _text_rows(source, file)
            if (first := next(rows, None)) is None:
                raise source.error(1, "the file has no rows.")
            yield first
            yield from rows
    except DAMAGE as error:
        raise UserError(
            f"{source.name}: the file is unreadable, damaged, or not what its name says ({error})."
        ) from None


def _unwrapped(rows: Iterator[Row], is_header: IsHeader) -> Iterator[Row]:
    """A file may be one object around its rows. Each row gets the object's other keys, so that those are judged too."""
    head = list(islice(rows, 2))
    outer = head[0].values if len(head) == 1 else {}
    lists = [key for key, value in outer.items() if isinstance(value, list) and {*map(type, value)} == {dict}]
    if len(lists) == 1 and lists[0].lower() in WRAPPERS and not is_header(list(outer)):
        entries, shared = outer[lists[0]], {key: outer[key] for key in outer if key not in lists}
        names = {name.lower() for entry in entries for name in entry}
        if names.isdisjoint(ROLE_KEYS) and is_header([*shared, *names]):
            place, size = head[0].place, head[0].size // len(entries)
            head = [Row(f"{place}, entry {n}", shared | entry, size) for n, entry in enumerate(entries, 1)]
    return chain(head, rows)


def _kind_of_text(source: OpenFile, is_header: IsHeader) -> str:
    """Excel and Notepad save rows as .txt too. Those are never taken for a document unless the recipe says so."""
    columns, format = source.source.columns, source.source.format
    if format == "text" and columns is None:
        return "text"
    with source.decoded() as file:
        head = source.checked(file.read(100_000), 1)
    asked = columns is not None or not is_header(["text"])
    if re.match(r'\s*(\[\s*)?\{\s*"', head):
        kind, shown = "json", "JSON"
    elif is_table(head, is_header, asked):
        kind, shown = "table", "a table"
    else:
        return "text"
    if not asked:
        raise UserError(
            f'{source.name} holds {shown}. To train on its rows, add this to the recipe: "columns": {{}}. '
            "To train on it as one document, set dataset_format to text."
        )
    return kind


def _text_rows(source: OpenFile, file: IO[str]) -> Iterator[Row]:
    """The file is one document, handed on in pieces so that it need not fit in memory."""
    line, first = 1, True
    text = file.read(TEXT_PIECE_CHARS)
    while text:
        more = file.read(TEXT_PIECE_CHARS)
        if first and not more and not text.strip():
            return
        # No tokenizer joins a word to the space that follows it, or in Chinese and Japanese to the stop.
        word_end = re.search(r"\S(?= \S)", more[:10_000]) or re.search(r"[^\W\d_](?=[，、。\n])", more[:10_000])
        cut = word_end.end() if word_end else 0
        piece, text = text + more[:cut], more[cut:]
        yield Row(f"{source.name} line {line}", {"text": source.checked(piece, line)}, len(piece), (first, not text))
        line, first = line + piece.count("\n"), False


def arrow_rows(source: OpenFile, file: IO[bytes], parquet: bool) -> Iterator[Row]:
    batches: Iterable[pa.RecordBatch]
    if parquet:
        batches = pq.ParquetFile(file).iter_batches(batch_size=256)
    else:
        magic = file.read(6)
        file.seek(0)
        if magic == b"ARROW1":
            arrow = pa.ipc.open_file(file)
            batches = map(arrow.get_batch, range(arrow.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
    slices = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
    numbers = itertools.count(1)
    for part in slices:
        size = part.nbytes // len(part)
        for values in _as_displayed(part).to_pylist():
            values = {name: _without_nulls(value) for name, value in values.items()}
            yield Row(f"{source.name} row {next(numbers)}", values, size)


def _as_displayed(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Widened directly, a float32 0.1 is 0.10000000149011612. By way of its text it stays 0.1."""

    def swapped(kind: pa.DataType, new: pa.DataType) -> pa.DataType:
        if pa.types.is_struct(kind):
            return pa.struct([member.with_type(swapped(member.type, new)) for member in kind])
        # A list of bare numbers is an embedding or a mask: long, and never text.
        if isinstance(kind, pa.ListType | pa.LargeListType) and pa.types.is_struct(kind.value_type):
            inner = swapped(kind.value_type, new)
            return kind if inner == kind.value_type else pa.large_list(inner)
        return new if kind == pa.float32() else kind

    columns = [c.cast(swapped(c.type, pa.string())).cast(swapped(c.type, pa.float64())) for c in batch.columns]
    return pa.RecordBatch.from_arrays(columns, batch.schema.names)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct the fields of all the others, as nulls: each tool would gain the others' parameters."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
