"""A source, opened: its files, its shape and its rows."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

from hf_ext.data.encode import chunked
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
        """Detected from the columns of the first rows together, since any one of them may lack a column."""
        with closing(self.rows([], self.files[:1])) as rows:
            names = dict.fromkeys(name for row in next(chunked(rows)) for name in row.values)
        try:
            return detect_shape(names, self.source.format, self.source.columns)
        except RowError as error:
            raise UserError(f"{self.files[0].name}: {error}") from None

    def rows(self, notes: list[str], files: list[DataFile] | None = None) -> Generator[Row, None, None]:
        for file in files or self.files:
            with file.open() as opened:
                yield from Reader(file.name, opened, self._is_header, notes)

    def _is_header(self, names: list[str]) -> bool:
        try:
            return bool(detect_shape(names, self.source.format, self.source.columns))
        except RowError:
            return False
