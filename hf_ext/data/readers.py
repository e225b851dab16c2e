"""Rows from one file, with their text as written.

`datasets.load_dataset` infers types, which turns "007" into 7 and "NA" into None, so JSON and CSV are parsed here.
"""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from hf_ext.errors import UserError

MAX_ROW_CHARS = 16_000_000
MAX_DEPTH = 100
JSON_BLOCK_CHARS = 1_000_000
TEXT_PIECE_CHARS = 2_000_000
HEADER_SEARCH_LINES = 30
KINDS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "table"),
    **dict.fromkeys([".txt", ".text"], "text"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters. Split it."
TOO_DEEP = f"the row nests deeper than the limit of {MAX_DEPTH} levels."


class RowError(Exception):
    """What is wrong with a row and how to mend it. The caller knows where the row is."""


class Row(NamedTuple):
    place: str  # "train.jsonl line 7"
    values: dict[str, Any]
    size: int  # roughly, in characters
    piece: tuple[bool, bool] | None = None  # of a text file: whether it is the first piece, and the last


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 is not trained as 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last of a repeated key's values, and drop the others in silence."""
    values = dict(pairs)
    for key, value in pairs if len(values) < len(pairs) else ():
        if value is not values[key] and value != values[key]:
            raise RowError(f'an object has two values for "{key}". Remove one, or give each an object of its own.')
    return values


DECODER = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_object)


def kind_of(name: str) -> str | None:
    return KINDS.get(PurePath(re.sub(r"\.(gz|zst)$", "", name.lower())).suffix)


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise RowError(TOO_DEEP)


@dataclass
class Reader:
    """The rows of an open file. `is_header` says whether some column names make a known shape."""

    name: str
    file: IO[bytes]
    is_header: Callable[[list[str]], bool]
    notes: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[Row]:
        readers = {"json": self._json, "table": self._table, "text": self._text}
        try:
            rows = readers.get(kind_of(self.name) or "", self._columnar)()
            if (first := next(rows, None)) is None:
                raise self._error(1, "the file has no rows.")
            yield first
            yield from rows
        except (pa.ArrowException, OSError, zlib.error, EOFError, OverflowError) as error:
            raise UserError(
                f"{self.name}: the file is unreadable, damaged, or not what its name says ({error})."
            ) from None

    def _error(self, line: int, problem: object) -> UserError:
        return UserError(f"{self.name} line {line}: {problem}")

    def _decoded(self) -> IO[str]:
        file: Any = self.file
        if self.name.lower().endswith(".gz"):
            file = gzip.GzipFile(fileobj=file)
        elif self.name.lower().endswith(".zst"):
            file = pa.CompressedInputStream(file, "zstd")
        # Bad bytes pass as surrogates, for _checked to find: a decoding error would not know its line.
        return io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")

    def _checked(self, text: str, line: int) -> str:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            line += text.count("\n", 0, error.start)
            raise self._error(line, "the text is not UTF-8. Save the file as UTF-8.") from None
        return text

    def _json(self) -> Iterator[Row]:
        """A list of objects, or objects one after another, read a few at a time whatever the file's size."""
        file, buffer, at, line = self._decoded(), "", 0, 1
        expected = "start"  # then "row" outside a list; "first", "item", "comma" inside one

        def read_more() -> bool:
            nonlocal buffer, at
            more = file.read(max(JSON_BLOCK_CHARS, len(buffer) - at))
            if more:
                buffer, at = self._checked(buffer[at:] + more, line), 0
            return bool(more)

        while True:
            start = _NOT_BLANK.search(buffer, at)
            to = start.start() if start else len(buffer)
            line, at = line + buffer.count("\n", at, to), to
            if not start:
                if read_more():
                    continue
                if expected not in ("start", "row"):
                    raise self._error(line, "the file ends before its list does. Was it cut short?")
                return
            if (expected, buffer[at]) in _PUNCTUATION:
                expected, at = _PUNCTUATION[expected, buffer[at]], at + 1
                continue
            if expected == "comma":
                raise self._error(line, "not valid JSON: a comma is missing before this row.")
            if buffer[at] != "{":
                found = buffer[at : at + 30].splitlines()[0]
                raise self._error(line, f'a row must be a JSON object such as {{"text": ...}}, but here is: {found}')
            try:
                values, end = DECODER.raw_decode(buffer, at)
                if end - at > MAX_ROW_CHARS:
                    raise RowError(TOO_LONG)
                if buffer.count("{", at, end) + buffer.count("[", at, end) > MAX_DEPTH:
                    check_depth(values)
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 12
                if unfinished and len(buffer) - at > MAX_ROW_CHARS:
                    raise self._error(line, TOO_LONG) from None
                if unfinished and read_more():
                    continue
                seen = line + buffer.count("\n", at, error.pos)
                where = f"line {seen}, column {error.colno}" if seen > line else f"character {error.pos - at + 1}"
                problem = error.msg.removesuffix(" at").removesuffix(" starting")
                raise self._error(line, f"the row is not valid JSON ({problem}, at {where}).") from None
            except RecursionError:
                raise self._error(line, TOO_DEEP) from None
            except (RowError, ValueError) as error:
                raise self._error(line, error) from None
            yield Row(f"{self.name} line {line}", values, end - at)
            line, at = line + buffer.count("\n", at, end), end
            expected = "row" if expected in ("start", "row") else "comma"

    def _lines(self) -> Iterator[str]:
        file = self._decoded()
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARS:
                raise self._error(number, TOO_LONG)
            yield self._checked(line, number)

    def _table(self) -> Iterator[Row]:
        csv.field_size_limit(MAX_ROW_CHARS)
        lines = self._lines()
        head = list(itertools.islice(lines, HEADER_SEARCH_LINES))
        if not "".join(head).strip():
            return
        above, delimiter, header = self._find_header(head)
        start = above + 1 + "".join(header).count("\n")  # A name may be wrapped.
        if any(line.strip(",;| \t\n") for line in head[:above]):
            self.notes.append(f"{self.name}: the header is line {above + 1}; the lines above it are not data.")
        while header and not header[-1].strip():
            header.pop()
        # "a, b" is typed with a space after every separator; a space in only some places belongs to the text.
        unquoted = [re.sub(r'"[^"]*("|$)', "", line) for line in head[above : above + 2]]
        spaced = all(0 < line.count(delimiter) == line.count(delimiter + " ") for line in unquoted)
        body = itertools.chain(head[start:], lines)
        table = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=spaced)
        line, names = start + 1, [name.strip() for name in header]
        try:
            for cells in table:
                if [cell.strip() for cell in cells] == names and len(names) > 1:  # Files joined end to end.
                    self.notes.append(f"{self.name} line {line} repeats the header, and is not data.")
                elif "".join(cells).strip():
                    if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
                        raise self._error(
                            line,
                            f"the header has {len(header)} cells and this row has {len(cells)}. "
                            f"Give every row all its cells, and put text that holds {delimiter!r} in double quotes.",
                        )
                    values = dict(zip(header, cells, strict=False))
                    # Spaces keep a repeated name's columns apart, for the shape to judge.
                    if len(values) < len(header):
                        values = {name + " " * i: cells[i] for i, name in enumerate(header)}
                    yield Row(f"{self.name} line {line}", values, sum(map(len, cells)))
                line = start + 1 + table.line_num
        except csv.Error as error:
            quoting = f'broken quotes ({error}). Put the whole cell in double quotes, and write a quote inside as "".'
            raise self._error(line, TOO_LONG if "field limit" in str(error) else quoting) from None

    def _find_header(self, head: list[str]) -> tuple[int, str, list[str]]:
        """The line and separator that give a known shape, else the first that give the most columns."""
        delimiters = "\t,;|" if ".tsv" in self.name.lower() else ",;\t|"

        def cells_at(number: int, delimiter: str) -> list[str]:
            """A quote that is never closed ends with its line, and does not take the rows below into the header."""
            try:
                return next(csv.reader(head[number:], delimiter=delimiter, skipinitialspace=True, strict=True))
            except csv.Error:
                return next(csv.reader([head[number].rstrip("\n")], delimiter=delimiter, skipinitialspace=True))

        candidates = [
            (number, delimiter, cells_at(number, delimiter))
            for number, line in enumerate(head)
            for delimiter in delimiters
            if line.strip(delimiter + " \t\n")
        ]

        def is_data(number: int, delimiter: str, cells: list[str]) -> bool:
            """A cell that reads "text" makes a shape by itself, but not below a full row of the same width."""
            widths = [sum(map(bool, row)) for n, d, row in candidates if n < number and d == delimiter]
            return len(cells) > 1 and len(cells) in widths and any(self.is_header([cell]) for cell in cells)

        if known := [candidate for candidate in candidates if self.is_header(candidate[2]) and not is_data(*candidate)]:
            return max(known, key=lambda candidate: sum(map(bool, candidate[2])))
        short = [candidate for candidate in candidates if max(map(len, candidate[2])) < 40] or candidates
        return max(short, key=lambda candidate: (sum(map(bool, candidate[2])) > 1, -candidate[0], len(candidate[2])))

    def _text(self) -> Iterator[Row]:
        """The file is one document, handed on in pieces so that it need not fit in memory."""
        file, line, first = self._decoded(), 1, True
        text = file.read(TEXT_PIECE_CHARS)
        while text:
            more = file.read(TEXT_PIECE_CHARS)
            if first and not more and not text.strip():
                return
            # No tokenizer joins a word to the space that follows it.
            word_end = re.search(r"\S(?= \S)", more[:10_000])
            cut = word_end.end() if word_end else 0
            piece, text = text + more[:cut], more[cut:]
            yield Row(f"{self.name} line {line}", {"text": self._checked(piece, line)}, len(piece), (first, not text))
            line, first = line + piece.count("\n"), False

    def _columnar(self) -> Iterator[Row]:
        batches: Iterable[pa.RecordBatch]
        if kind_of(self.name) == "parquet":
            batches = pq.ParquetFile(self.file).iter_batches(batch_size=256)
        else:
            magic = self.file.read(6)
            self.file.seek(0)
            if magic == b"ARROW1":
                arrow = pa.ipc.open_file(self.file)
                batches = map(arrow.get_batch, range(arrow.num_record_batches))
            else:
                batches = pa.ipc.open_stream(self.file)
        slices = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
        numbers = itertools.count(1)
        for part in slices:
            size = part.nbytes // len(part)
            for values in _as_displayed(part).to_pylist():
                values = {name: _without_nulls(value) for name, value in values.items()}
                yield Row(f"{self.name} row {next(numbers)}", values, size)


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


_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_PUNCTUATION = {
    ("start", "["): "first",
    ("first", "]"): "start",
    ("item", "]"): "start",
    ("comma", "]"): "start",
    ("comma", ","): "item",
    ("row", ","): "row",
}
