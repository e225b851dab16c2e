"""Write rows as a file, in the format that its extension names."""

import csv
import io
import json
import math
import re
from collections.abc import Callable
from typing import Any

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from hf_ext.system.errors import UserError

Rows = list[dict[str, Any]]
SHEET_ROWS, CELL_CHARS = 1_048_575, 32_767  # Excel's limits
# What XML cannot hold, and text that looks like a workbook's escape for that.
_UNWRITABLE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def table_bytes(rows: Rows, suffix: str, untrusted: str = "") -> bytes:
    """No cell of a workbook is a formula. In CSV and TSV, `'` keeps the `untrusted` column's cells from being one."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    if suffix in (".csv", ".tsv"):
        risky = re.compile(r"\A(?=\s*[=+\-@])(?![+-]\d+(?:\.\d+)?\Z)")
        rows = [row | {untrusted: risky.sub("'", row[untrusted])} if row.get(untrusted) else row for row in rows]
    return WRITERS[suffix](names, rows)


def _delimited(names: list[str], rows: Rows, delimiter: str = ",") -> bytes:
    lines = io.StringIO()
    csv.writer(lines, delimiter=delimiter).writerows([names, *([_text(row.get(n)) for n in names] for row in rows)])
    text = lines.getvalue()
    return _encoded(text if text.isascii() else "\ufeff" + text)  # Without the mark, Excel guesses another encoding.


def _parquet(names: list[str], rows: Rows) -> bytes:
    def column(values: list[Any]) -> list[Any]:
        try:
            pq.write_table(pa.table([values], ["trial"]), pa.MockOutputStream())
        except (pa.ArrowException, OverflowError, UnicodeError):  # The values have no one type that Parquet has.
            return [None if value is None else _encoded(_text(value)).decode() for value in values]
        return values

    pq.write_table(pa.table([column([row.get(name) for row in rows]) for name in names], names), file := io.BytesIO())
    return file.getvalue()


def _workbook(names: list[str], rows: Rows) -> bytes:
    book = openpyxl.Workbook()
    for number, row in enumerate([dict(zip(names, names, strict=True)), *rows], 1):
        for place, name in enumerate(names, 1):
            value = row.get(name)
            text = _UNWRITABLE.sub(lambda match: f"_x{ord(match[0]):04X}_", _encoded(_text(value)).decode())
            if len(text) > CELL_CHARS or len(rows) > SHEET_ROWS:
                raise UserError(
                    f"A sheet holds {SHEET_ROWS:,} rows and a cell {CELL_CHARS:,} characters, and these rows need "
                    "more. Write a .csv, .jsonl or .parquet file."
                )
            if isinstance(value, int | float) and abs(value) < 1e15:  # Excel keeps 15 digits.
                book.active.cell(number, place, value)
            elif text:
                book.active.cell(number, place, text).data_type = "s"
    book.save(file := io.BytesIO())
    return file.getvalue()


def _text(value: Any) -> str:
    return "" if value is None else _json(value) if isinstance(value, dict | list | int | float) else str(value)


def _json(value: Any) -> str:
    """A number that was read from JSON keeps its spelling."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json(name)}: {_json(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_json, value))}]"
    if isinstance(value, float):
        return getattr(value, "text", repr(value) if math.isfinite(value) else "null")
    return json.dumps(value, ensure_ascii=False, default=str)


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # JSON can hold half of a surrogate pair.


WRITERS: dict[str, Callable[[list[str], Rows], bytes]] = {
    ".csv": _delimited,
    ".tsv": lambda names, rows: _delimited(names, rows, "\t"),
    ".jsonl": lambda _, rows: _encoded("".join(f"{_json(row)}\n" for row in rows)),
    ".json": lambda _, rows: _encoded("[\n" + ",\n".join(map(_json, rows)) + "\n]\n"),
    ".parquet": _parquet,
    ".xlsx": _workbook,
}
