"""Rows from one sheet of an Excel workbook."""

import re
import zipfile
from collections.abc import Iterator
from datetime import timedelta
from decimal import Decimal
from itertools import chain, islice
from typing import IO, Any

from python_calamine import CalamineSheet, CellError, SheetTypeEnum, SheetVisibleEnum, load_workbook

from hf_ext.data.read.row import OpenFile, Row, source_with
from hf_ext.data.read.table import HEADER_SEARCH_LINES, Candidate, IsHeader, choose_header, named_rows
from hf_ext.system.errors import UserError

MAX_UNPACKED_BYTES = 500_000_000
MAX_CELLS = 20_000_000
_FILLED_CELL = re.compile(rb"""[<:]c (?:[^<>]* )??r=["']([A-Z]{1,3})(\d{1,9})["'][^<>/]*>(?!</)""")


def workbook_rows(source: OpenFile, file: IO[bytes], is_header: IsHeader, notes: list[str]) -> Iterator[Row]:
    _check_size(source.name, file)
    file.seek(0)
    sheet = _sheet(source, file, is_header, notes)
    _, left = sheet.start or (0, 0)
    cells: Iterator[Any] = sheet.iter_rows(preserve_errors=True)
    rows = {number: row for number, row in enumerate(cells, 1) if row.count("") < len(row)}
    for (top, column), (bottom, _) in sheet.merged_cell_ranges:
        if top + 1 in rows and 0 <= column - left < sheet.width:
            for number in filter(rows.__contains__, range(top + 2, bottom + 2)):
                rows[number][column - left] = rows[top + 1][column - left]
    errors = [f"{cell.value} in row {n}" for n, row in rows.items() for cell in row if type(cell) is CellError]
    used = [i for i in range(sheet.width) if any(row[i] != "" for row in rows.values())]
    shown = ((number, [_shown(row[i]) for i in used]) for number, row in rows.items())
    records = (record for record in shown if "".join(record[1]).strip())
    if not (head := list(islice(records, HEADER_SEARCH_LINES))):
        return
    number, _, header = choose_header([Candidate(n, "", row) for n, row in head], is_header)
    if number > head[0][0]:
        notes.append(f"{source.name}: the header is row {number}; the rows above it are not data.")
    if errors:
        more = f" and {len(errors) - 5:,} more" if errors[5:] else ""
        notes.append(f"{source.name}: a cell that holds an error is read as empty: {', '.join(errors[:5])}{more}.")
    header = [name if name.strip() else f"column {left + i + 1}" for i, name in zip(used, header, strict=True)]
    below = chain((record for record in head if record[0] > number), records)
    yield from named_rows(f"{source.name} row", header, below, notes)


def _check_size(name: str, file: IO[bytes]) -> None:
    """calamine holds a sheet as one block, from its first filled cell to its last, at 32 bytes a cell."""
    with zipfile.ZipFile(file) as archive:
        parts = [part for part in archive.infolist() if "/media/" not in part.filename]
        if sum(part.file_size for part in parts) > MAX_UNPACKED_BYTES:
            raise UserError(f"{name} unpacks past the limit of {MAX_UNPACKED_BYTES // 10**6} MB. Save it as CSV.")
        for part in parts:
            height, width, block = 0, 0, b""
            with archive.open(part) as unpacked:
                while more := unpacked.read(1 << 20):
                    block = block[-200:] + more
                    if cells := _FILLED_CELL.findall(block):
                        columns, numbers = map(set, zip(*cells, strict=True))
                        height, width = max(height, *map(int, numbers)), max(width, *map(_column_number, columns))
                    if height * width > MAX_CELLS:
                        raise UserError(
                            f"{name}: a sheet reaches row {height:,} and column {width:,}, past the limit of "
                            f"{MAX_CELLS:,} cells. Delete what lies far from the table, or save the table as CSV."
                        )


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _sheet(source: OpenFile, file: IO[bytes], is_header: IsHeader, notes: list[str]) -> CalamineSheet:
    book, asked = load_workbook(file), source.source.sheet
    visible = {
        s.name: s.visible == SheetVisibleEnum.Visible for s in book.sheets_metadata if s.typ == SheetTypeEnum.WorkSheet
    }
    named = [name for name in visible if asked and name.lower() == asked.lower()]
    sheets = [book.get_sheet_by_name(name, load_merged_cells=True) for name in named or visible]
    if not (filled := [sheet for sheet in sheets if sheet.start]):
        raise source.error(1, "the file has no rows.")

    def has_shape(sheet: CalamineSheet) -> bool:
        return any(is_header(list(map(_shown, row))) for row in sheet.to_python(nrows=HEADER_SEARCH_LINES))

    rivals = [sheet for sheet in filled if visible[sheet.name]] or filled
    best = max(rivals, key=lambda sheet: (has_shape(sheet), sheet.height))
    if has_shape(best):  # Beside it, one column of other text is a "Read me".
        rivals = [sheet for sheet in rivals if sheet.width > 1 or has_shape(sheet)]
    if rivals[1:] or (asked and not named):
        raise UserError(
            f"{source.name} has the sheets {', '.join(sheet.name for sheet in filled)}. Name one, as in "
            f"{source_with(source.source, sheet=best.name)}, or list a source for each."
        )
    if others := [sheet.name for sheet in filled if sheet is not best]:
        notes.append(f"{source.name}: not read, as a hidden sheet or one of notes: {', '.join(others)}.")
    return best


def _shown(cell: Any) -> str:
    match cell:
        case str():
            return cell.replace("\r\n", "\n")
        case bool():
            return str(cell).upper()
        case float():  # Excel shows 15 digits.
            return str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else f"{Decimal(f'{cell:.15g}'):f}"
        case timedelta():
            minutes, seconds = divmod(round(abs(cell.total_seconds())), 60)
            return f"{'-' * (cell.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        case CellError():
            return ""
    return str(cell)
