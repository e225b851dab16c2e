"""The columns that a shape does not use. One that is probably part of the task stops the run, with the fix."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from hf_ext.data.cells import as_json, quoted
from hf_ext.data.conversation import Conversation
from hf_ext.data.detect import detect_shape
from hf_ext.data.guess import PREFERENCES, Column, bearing, guess_columns
from hf_ext.data.read.row import Row, RowError
from hf_ext.data.shapes import Shape
from hf_ext.recipe.fields import DataArguments, Source
from hf_ext.recipe.values import as_written
from hf_ext.system.errors import UserError

MOST_COLUMNS = 1000
_SFT = '"objective": "sft"'


@dataclass
class Leftovers:
    shape: Shape
    source: Source
    data: DataArguments
    _columns: dict[str, Column] = field(default_factory=dict)
    _unused: dict[tuple[str, ...], list[str]] = field(default_factory=dict)  # for a row's names
    _first: dict[str, dict[str, Any]] = field(default_factory=dict)  # the first row to fill each column
    _head: list[dict[str, Any]] = field(default_factory=list)

    def check_first(self, rows: list[Row]) -> Shape:
        """Judge the first rows together. With `objective` set, the shape may gain their column of marks."""
        self._head = [row.values for row in rows]
        for values in self._head:
            self._add(values)
        shape = self.shape
        parts: dict[str, Any] = {**shape.parts_among(self._rows), **shape.made}
        if not self.data.objective and (preference := parts.get("rejected") or parts.get("desirable")):
            own = (
                self.essentials()
                | (self.source.columns or {})
                | {"rejected" if "rejected" in parts else "desirable": None}
            )
            choices = {"To train the preferred answers alone": _SFT, "To leave that column out": self.line(own)}
            raise _refusal(f"these are preference rows, with the column {as_json(preference)}", choices)
        if len(marks := self._marks(self._columns)) == 1 and self._columns[marks[0]].words & PREFERENCES:
            if self.data.objective:
                self.shape = replace(shape, optional=shape.optional | {"desirable": marks}, _found={})
                del self._columns[marks[0]]
            else:
                self._judge(self._columns, marks[0])
        self._judge(self._columns)
        return self.shape

    def check(self, row: Row) -> list[str]:
        """Judge a later row as the first were, and name the columns that are new in it."""
        known = len(self._columns)
        if changed := self._add(row.values):
            self._judge(changed)
        return list(self._columns)[known:] if len(self._columns) > known else []

    def _add(self, values: dict[str, Any]) -> list[str]:
        if (unused := self._unused.get(names := tuple(values))) is None:
            unused = self.shape.unused(names)
            if len(self._unused) < MOST_COLUMNS:
                self._unused[names] = unused
        changed = []
        for name in unused:
            if name not in self._columns and len(self._columns) < MOST_COLUMNS:
                self._columns[name] = Column(name)
            if name in self._columns and self._columns[name].add(values[name]):
                self._first.setdefault(name, values)
                changed.append(name)
        return changed

    def _kinds(self, names: Iterable[str]) -> dict[str, str]:
        """`dataset_format` says what the shape is, and not that a rejected answer may be trained."""
        source, shape = self.source, self.shape
        if source.columns or source.prompt_template or source.answer_template or shape.name == "tokenized":
            return {}
        kinds = {n: bearing(self._columns[n], not shape.is_chat, self._used(n)) for n in names if n in self._first}
        wanted = ("marks", "one of a pair of answers") if shape.settled or shape.name == "preference" else None
        return {name: kind for name, kind in kinds.items() if kind and (not wanted or kind in wanted)}

    def _marks(self, names: Iterable[str]) -> list[str]:
        return [name for name, kind in self._kinds(names).items() if kind == "marks"]

    def _used(self, name: str) -> list[str]:
        with suppress(RowError):  # It is reported when the row is encoded.
            row = self.shape.parse(self._first[name], "\n\n")
            if not isinstance(row, Conversation):
                return [str(row).strip()]
            return [message.get("content", "").strip() for message in row.messages]
        return []

    def _judge(self, changed: Iterable[str], usual_mark: str | None = None) -> None:
        if not self._kinds(changed):
            return
        kinds = self._kinds(self._columns)
        parts, without = self.shape.parts_among(self._rows), self.essentials()
        asked = [name for name, kind in kinds.items() if kind == "part of the question"]
        wanted = dict(without)
        if "a label or an answer" in kinds.values():
            wanted = guess_columns(self._rows, {})
        elif asked and "messages" in parts:
            wanted["system"] = [*filter(None, [parts.get("system")]), *asked]
        elif asked:
            options = [name for name in asked if self._columns[name].words & {"option", "choice"}]
            question = [parts["prompt"], *filter(None, [parts.get("input")])]
            wanted["prompt"] = [*(name for name in asked if name not in options), *question, *options]
        for name in [name for name, kind in kinds.items() if kind == "reasoning"][:1]:
            wanted["reasoning"] = name

        choices = {}
        if marks := self._marks(kinds):
            line = self.line(wanted | {"desirable": marks[0]})
            line = line if self.data.objective else _SFT if usual_mark and len(kinds) == 1 else f"{_SFT}, {line}"
            choices[f'To train only the answers whose "{marks[0]}" is true'] = line
        if wanted != without:
            choices["To use " + ("them" if len(kinds) > 1 else "it")] = self.line(wanted)
        choices["If the marks mean something else" if marks else "To go without"] = self.line(without)
        found = [
            f"{quoted([name])} looks like {kind.replace('marks', 'a preference mark')}" for name, kind in kinds.items()
        ]
        raise _refusal(f"{'; '.join(found)}. It would be left out", choices)

    def line(self, columns: dict[str, Any]) -> str:
        return recipe_line(self.source, self.data, columns, {name: None for row in self._rows for name in row})

    def essentials(self) -> dict[str, Any]:
        """The `columns` that read the rows as they are read now."""
        parts = self.shape.parts_among(self._rows)
        return {part: name for part, name in parts.items() if part in self.shape.required or part == "desirable"}

    @property
    def _rows(self) -> list[dict[str, Any]]:
        return [*self._head, *self._first.values()]


def recipe_line(source: Source, data: DataArguments, columns: dict[str, Any], names: Iterable[str]) -> str:
    """What to write in the recipe so that this source has these columns, and the others stay as they are."""
    mended = replace(source, columns=columns)
    with suppress(RowError):
        try:
            detect_shape(names, mended)
        except UserError:  # They are not the parts of the stated format.
            mended = replace(mended, format=None)
    keys: dict[str, Any] = {"dataset_format": None} if mended.format != source.format and data.dataset_format else {}
    is_own = source.columns != data.columns or source.format != data.dataset_format
    if data.sources == [source] and not is_own:
        keys["columns"] = columns
    else:
        key, sources = ("dataset", data.sources) if source in data.sources else ("eval_dataset", data.eval_sources)
        keys[key] = [mended if other == source else other for other in sources]
    return as_json(as_written(keys))[1:-1]


def _refusal(problem: str, choices: dict[str, str]) -> RowError:
    lines = "".join(f"\n{purpose}:\n  {line}" for purpose, line in choices.items())
    return RowError(f"{problem}. Add {'one of these lines' if len(choices) > 1 else 'this line'} to the recipe.{lines}")
