"""Rows from CSV and TSV, as spreadsheets save them and people type them."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

from hf_ext.data.read.row import MAX_ROW_CHARS, TOO_LONG, OpenFile, Row

HEADER_SEARCH_LINES = 30
IsHeader = Callable[[list[str]], bool]  # whether some column names make a known shape
# It may run past the lines that are searched for a header.
_QUOTED_CELL = re.compile(r'(?<![^,;\t|\n]) *"(?:[^"]|"")*+(?:"(?![^,;\t|\n])|(?P<open>\Z))')


class Candidate(NamedTuple):
    """A line that may be the header."""

    above: int
    delimiter: str
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def table_rows(source: OpenFile, file: IO[str], is_header: IsHeader, notes: list[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARS)
    lines = _lines(source, file)
    head = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    if not (candidates := _candidates(head, "\t,;|" if re.search(r"(?i)\.(tsv|te?xt)", source.name) else ",;\t|")):
        return
    above, delimiter, header = choose_header(candidates, is_header)
    start = above + 1 + "".join(header).count("\n")  # A name may be wrapped.
    if any(line.strip(",;| \t\n") for line in head[:above]):
        notes.append(f"{source.name}: the header is line {above + 1}; the lines above it are not data.")
    while header and not header[-1].strip():
        header.pop()
    # "a, b" is typed with a space after every separator; a space in only some places belongs to the text.
    unquoted = [re.sub(rf'[{delimiter}]?"[^"]*("|$)', "", line) for line in head[above : above + 2]]
    spaced = all(0 < line.count(delimiter) == line.count(delimiter + " ") for line in unquoted)
    body = itertools.chain(head[start:], lines)
    table = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=spaced)

    def records() -> Iterator[tuple[int, list[str]]]:
        line = start + 1
        try:
            for cells in table:
                if "".join(cells).strip():
                    if problem := _misfit(cells, len(header), delimiter):
                        raise source.error(line, problem)
                    yield line, cells
                line = start + 1 + table.line_num
        except csv.Error as error:
            quoting = f'broken quotes ({error}). Put the whole cell in double quotes, and write a quote inside as "".'
            raise source.error(line, TOO_LONG if "field limit" in str(error) else quoting) from None

    yield from named_rows(f"{source.name} line", header, records(), notes)


def named_rows(
    place: str, header: list[str], records: Iterable[tuple[int, list[str]]], notes: list[str]
) -> Iterator[Row]:
    names = [name.strip() for name in header]
    if len(set(header)) < len(header):  # Spaces keep a repeated name's columns apart, for the shape to judge.
        header = [name + " " * i * (names.count(names[i]) > 1) for i, name in enumerate(header)]
    for number, cells in records:
        if len(names) > 1 and [cell.strip() for cell in cells] == names:  # Files joined end to end.
            notes.append(f"{place} {number} repeats the header, and is not data.")
        else:
            yield Row(f"{place} {number}", dict(zip(header, cells, strict=False)), sum(map(len, cells)))


def choose_header(candidates: list[Candidate], is_header: IsHeader) -> Candidate:
    """The line and separator that give a known shape, else the first that give the most columns."""
    widths = {(line.above, line.delimiter): len(line.cells) for line in candidates}

    def is_data(line: Candidate) -> bool:
        """Below a full row of its width, a line is no header for holding "text", or for a bar in one of its cells."""
        rivals = [
            earlier.delimiter
            for earlier in candidates
            if earlier.above < line.above and 1 < earlier.filled == widths.get((line.above, earlier.delimiter))
        ]
        return any(rival != line.delimiter or any(is_header([cell]) for cell in line.cells) for rival in rivals)

    if known := [line for line in candidates if is_header(line.cells) and not is_data(line)]:
        return max(known, key=lambda line: line.filled)
    short = [line for line in candidates if max(map(len, line.cells)) < 40] or candidates
    return max(short, key=lambda line: (line.filled > 1, -line.above, len(line.cells)))


def is_table(head: str, is_header: IsHeader, expected: bool) -> bool:
    """Whether a text opens with a header, below a title at most, and with rows of its width unless it is `expected`."""
    for delimiter in "\t,;":
        reader = csv.reader(io.StringIO(head), delimiter=delimiter)
        rows = list(itertools.islice((row for row in reader if "".join(row).strip()), HEADER_SEARCH_LINES))
        for above, header in enumerate(rows[:4]):
            below = rows[above + 1 : -1] or rows[above + 1 :]  # The last may be cut short.
            even = sum(map(bool, header)) > 1 and {len(row) for row in below} == {len(header)}
            if (even and delimiter == "\t") or ((even or expected) and is_header(header)):
                return True
    return False


def _misfit(cells: list[str], width: int, delimiter: str) -> str | None:
    if len(cells) < width or "".join(cells[width:]).strip():
        return (
            f"the header has {width} cells and this row has {len(cells)}. "
            f"Give every row all its cells, and put text that holds {delimiter!r} in double quotes."
        )
    if delimiter == "\t" and width > 1:
        # Many programs write tab-separated text without quoting, so a quote there may be only a quote.
        first, *others = "\t".join(cells).split("\n")
        others = [line for line in others if line.strip()]
        if any(line[0] != "\t" for line in others) and {line.count("\t") for line in [first, *others]} == {
            len(cells) - 1
        }:
            return (
                f"a quote joins {len(others) + 1} lines that each look like a row. If they are rows, put each cell "
                'that holds a quote in double quotes, and write the quote as "". If not, save it as .xlsx or CSV.'
            )
    return None


def _lines(source: OpenFile, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise source.error(number, TOO_LONG)
        yield source.checked(line, number)


def _candidates(head: list[str], delimiters: str) -> list[Candidate]:
    """Each line that starts a row, under each separator that it holds outside quotes."""

    def hidden(cell: re.Match[str]) -> str:
        in_title = cell["open"] is not None and "\n" not in cell.string[: cell.start()].lstrip()
        return cell[0] if in_title else "x" + "\n\0" * cell[0].count("\n")

    def cells_at(number: int, delimiter: str) -> list[str]:
        """A quote that is never closed ends with its line, and does not take the rows below into the header."""
        try:
            return next(csv.reader(head[number:], delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            return next(csv.reader([head[number].rstrip("\n")], delimiter=delimiter, skipinitialspace=True))

    candidates, number = [], 0
    for row in re.split("\n(?!\0)", _QUOTED_CELL.sub(hidden, "".join(head))):
        for delimiter in delimiters:
            if (delimiter in row or delimiter == delimiters[0]) and row.strip(delimiter + " \t"):
                candidates.append(Candidate(number, delimiter, cells_at(number, delimiter)))
        number += 1 + row.count("\n")
    return candidates
