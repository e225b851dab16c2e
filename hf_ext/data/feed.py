"""A source, opened: its files, its shape and its rows."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

from hf_ext.data.readers import Reader, Row, RowError
from hf_ext.data.shapes import Shape, detect_shape
from hf_ext.data.sources import DataFile
from hf_ext.errors import UserError
from hf_ext.recipe.arguments import Source


@dataclass
class Feed:
    name: str
    source: Source
    files: list[DataFile]
    for_eval: bool

    @cached_property
    def shape(self) -> Shape:
        """Detected from the first row."""
        with closing(self.rows([])) as rows:  # type: ignore[type-var]
            first = next(rows)
        try:
            return detect_shape(first.values, self.source.format, self.source.columns)
        except RowError as error:
            raise UserError(f"{first.place if first.piece else self.files[0].name}: {error}") from None

    def rows(self, notes: list[str], files: list[DataFile] | None = None) -> Iterator[Row]:
        for file in files or self.files:
            with file.open() as opened:
                yield from Reader(file.name, opened, self._is_header, notes)

    def _is_header(self, names: list[str]) -> bool:
        try:
            return bool(detect_shape(names, self.source.format, self.source.columns))
        except RowError:
            return False
