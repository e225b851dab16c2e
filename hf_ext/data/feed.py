"""A source, opened: its files, its shape and its rows."""

import json
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hf_ext.data.encode import chunked
from hf_ext.data.read.row import Row, RowError
from hf_ext.data.read.sources import DataFile
from hf_ext.data.shapes import Shape, detect_shape, quoted
from hf_ext.recipe.fields import Source
from hf_ext.system.errors import UserError


@dataclass
class Feed:
    name: str
    source: Source
    files: list[DataFile]
    for_eval: bool

    @cached_property
    def columns(self) -> dict[str, Any]:
        """Each with one of its values. Those of the first rows together, since any one row may lack a column."""
        with closing(self.rows([], self.files[:1])) as rows:
            return {name: value for row in next(chunked(rows)) for name, value in row.values.items()}

    @cached_property
    def shape(self) -> Shape:
        try:
            return detect_shape(self.columns, self.source.format, self.source.columns)
        except RowError as error:
            nested = None if self.source.columns else _nested_rows(self.columns)
            raise UserError(f"{self.files[0].name}: {nested or error}") from None

    @property
    def identity(self) -> list[Any]:
        """What decides how its files' rows become examples. Stored runs are recognized by it."""
        return [self.shape.required, self.shape.optional]

    @property
    def notes(self) -> list[str]:
        unused = self.shape.unused(self.columns)
        return [f"{self.name}: read as {self.shape.name}, without {quoted(unused)}."] if unused else []

    def rows(self, notes: list[str], files: list[DataFile] | None = None) -> Generator[Row, None, None]:
        for file in files or self.files:
            yield from file.rows(self.source, self._is_header, notes)

    def _is_header(self, names: list[str]) -> bool:
        try:
            return bool(detect_shape(names, self.source.format, self.source.columns))
        except RowError:
            return False


def _nested_rows(columns: dict[str, Any]) -> str | None:
    """What to do about rows or messages that lie a level deeper or higher than any shape has them."""
    if columns.keys() >= {"role", "content"}:
        return 'each row is one message. Write each conversation as {"messages": [...]}.'
    for name, value in columns.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            if value[0].keys() & {"role", "from"}:
                line = json.dumps({"messages": name}, ensure_ascii=False)
                return f'the columns {quoted(columns)} make no known shape. Add this to the recipe: "columns": {line}'
            with suppress(RowError):
                detect_shape(value[0], None, None)
                return f"the rows are inside {quoted([name])}. Save that list alone, or as JSON Lines."
    return None
