"""Rows from JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from hf_ext.data.read.row import MAX_ROW_CHARS, TOO_LONG, OpenFile, Row, RowError

MAX_DEPTH = 100
JSON_BLOCK_CHARS = 1_000_000
TOO_DEEP = f"the row nests deeper than the limit of {MAX_DEPTH} levels."
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_PUNCTUATION = {
    ("start", "["): "first",
    ("first", "]"): "start",
    ("item", "]"): "start",
    ("comma", "]"): "start",
    ("comma", ","): "item",
    ("row", ","): "row",
}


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


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise RowError(TOO_DEEP)


def json_rows(source: OpenFile, file: IO[str]) -> Iterator[Row]:
    """A list of objects, or objects one after another, read a few at a time whatever the file's size."""
    buffer, at, line = "", 0, 1
    expected = "start"  # then "row" outside a list; "first", "item", "comma" inside one

    def read_more() -> bool:
        nonlocal buffer, at
        more = file.read(max(JSON_BLOCK_CHARS, len(buffer) - at))
        if more:
            buffer, at = source.checked(buffer[at:] + more, line), 0
        return bool(more)

    while True:
        start = _NOT_BLANK.search(buffer, at)
        to = start.start() if start else len(buffer)
        line, at = line + buffer.count("\n", at, to), to
        if not start:
            if read_more():
                continue
            if expected not in ("start", "row"):
                raise source.error(line, "the file ends before its list does. Was it cut short?")
            return
        if (expected, buffer[at]) in _PUNCTUATION:
            expected, at = _PUNCTUATION[expected, buffer[at]], at + 1
            continue
        if expected == "comma":
            raise source.error(line, "not valid JSON: a comma is missing before this row.")
        if buffer[at] != "{":
            found = buffer[at : at + 30].splitlines()[0]
            raise source.error(line, f'a row must be a JSON object such as {{"text": ...}}, but here is: {found}')
        try:
            values, end = DECODER.raw_decode(buffer, at)
            if end - at > MAX_ROW_CHARS:
                raise RowError(TOO_LONG)
            if buffer.count("{", at, end) + buffer.count("[", at, end) > MAX_DEPTH:
                check_depth(values)
        except json.JSONDecodeError as error:
            unfinished = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 12
            if unfinished and len(buffer) - at > MAX_ROW_CHARS:
                raise source.error(line, TOO_LONG) from None
            if unfinished and read_more():
                continue
            seen = line + buffer.count("\n", at, error.pos)
            where = f"line {seen}, column {error.colno}" if seen > line else f"character {error.pos - at + 1}"
            problem = error.msg.removesuffix(" at").removesuffix(" starting")
            raise source.error(line, f"the row is not valid JSON ({problem}, at {where}).") from None
        except RecursionError:
            raise source.error(line, TOO_DEEP) from None
        except (RowError, ValueError) as error:
            raise source.error(line, error) from None
        yield Row(f"{source.name} line {line}", values, end - at)
        line, at = line + buffer.count("\n", at, end), end
        expected = "row" if expected in ("start", "row") else "comma"
