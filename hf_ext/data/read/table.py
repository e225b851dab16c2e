"""Rows from CSV and TSV, as spreadsheets save them and people type them."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator

from hf_ext.data.read.row import MAX_ROW_CHARS, TOO_LONG, OpenFile, Row

HEADER_SEARCH_LINES = 30
IsHeader = Callable[[list[str]], bool]  # whether some column names make a known shape


def table_rows(source: OpenFile, is_header: IsHeader, notes: list[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARS)
    lines = _lines(source)
    head = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    if not "".join(head).strip():
        return
    above, delimiter, header = _find_header(source.name, head, is_header)
    start = above + 1 + "".join(header).count("\n")  # A name may be wrapped.
    if any(line.strip(",;| \t\n") for line in head[:above]):
        notes.append(f"{source.name}: the header is line {above + 1}; the lines above it are not data.")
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
                notes.append(f"{source.name} line {line} repeats the header, and is not data.")
            elif "".join(cells).strip():
                if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
                    raise source.error(
                        line,
                        f"the header has {len(header)} cells and this row has {len(cells)}. "
                        f"Give every row all its cells, and put text that holds {delimiter!r} in double quotes.",
                    )
                values = dict(zip(header, cells, strict=False))
                # Spaces keep a repeated name's columns apart, for the shape to judge.
                if len(values) < len(header):
                    values = {name + " " * i: cells[i] for i, name in enumerate(header)}
                yield Row(f"{source.name} line {line}", values, sum(map(len, cells)))
            line = start + 1 + table.line_num
    except csv.Error as error:
        quoting = f'broken quotes ({error}). Put the whole cell in double quotes, and write a quote inside as "".'
        raise source.error(line, TOO_LONG if "field limit" in str(error) else quoting) from None


def _lines(source: OpenFile) -> Iterator[str]:
    file = source.decoded()
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise source.error(number, TOO_LONG)
        yield source.checked(line, number)


def _find_header(name: str, head: list[str], is_header: IsHeader) -> tuple[int, str, list[str]]:
    """The line and separator that give a known shape, else the first that give the most columns."""
    delimiters = "\t,;|" if ".tsv" in name.lower() else ",;\t|"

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
        return len(cells) > 1 and len(cells) in widths and any(is_header([cell]) for cell in cells)

    if known := [candidate for candidate in candidates if is_header(candidate[2]) and not is_data(*candidate)]:
        return max(known, key=lambda candidate: sum(map(bool, candidate[2])))
    short = [candidate for candidate in candidates if max(map(len, candidate[2])) < 40] or candidates
    return max(short, key=lambda candidate: (sum(map(bool, candidate[2])) > 1, -candidate[0], len(candidate[2])))
