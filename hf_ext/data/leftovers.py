"""The columns that a shape does not use. One that is probably part of the task stops the run, with the fix."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from hf_ext.data import guess
from hf_ext.data.cells import Template, as_json, quoted
from hf_ext.data.conversation import Conversation
from hf_ext.data.detect import detect_shape
from hf_ext.data.read.row import RowError
from hf_ext.data.shapes import Shape
from hf_ext.recipe.fields import DataArguments, Source
from hf_ext.recipe.objectives import SFT, Objective
from hf_ext.recipe.values import as_written
from hf_ext.system.errors import UserError

MOST_COLUMNS = 1000


@dataclass
class Leftovers:
    """Judges the first rows together. With `objective` set, `shape` may gain their column of marks."""

    shape: Shape
    source: Source
    data: DataArguments
    head: list[dict[str, Any]]
    _columns: dict[str, guess.Column] = field(default_factory=dict)
    _first: dict[str, dict[str, Any]] = field(default_factory=dict)  # the first row to fill each column

    def __post_init__(self) -> None:
        self._unused = lru_cache(MOST_COLUMNS)(self.shape.unused)
        for values in self.head:
            self._add(values)
        parts = {**self.shape.parts_among(self.head), **self.shape.made}
        for part in parts.keys() & {"rejected", "desirable"} if not self.data.objective else ():
            line = self.line(self.essentials | self._stated | {part: None})
            choices = {
                "To learn from both kinds of answer": f'"objective": "{"dpo" if part == "rejected" else "kto"}"',
                "To train the preferred answers alone": '"objective": "sft"',
                "To leave that column out": line,
            }
            raise _refusal(f"these are preference rows, with the column {as_json(parts[part])}", choices)
        # Under another name, true may mean anything, such as that an answer is toxic.
        usual = [
            name for name, kind in self._kinds(self._columns).items() if kind == guess.MARK and self._is_usual(name)
        ]
        if len(usual) == 1 and self.data.objective:
            self.shape = replace(self.shape, optional=self.shape.optional | {"desirable": usual}, _found={})
            del self._columns[usual[0]]
        self._judge(self._columns, objective_suffices=len(usual) == 1)

    def require(self, objective: Objective) -> None:
        """Refuse rows that lack what the objective learns from."""
        shape, name = self.shape, self.data.objective
        parts = {**shape.parts_among(self.head), **shape.made}
        if objective is not SFT and not shape.is_chat:
            raise RowError(f'{name} needs prompts, and these are {shape.name} rows. Name theirs in "columns".')
        if objective.ranks and isinstance(parts.get("chosen"), Template):
            raise RowError("answer_template would make the chosen answer unlike the rejected one. Remove it.")
        if not objective.ranks or "rejected" in parts or ("desirable" in parts and objective.example != "pair"):
            return
        if "desirable" in parts:
            raise _refusal(
                "dpo needs pairs, and each row has one marked answer", {"To use marks": '"objective": "kto"'}
            )
        wanted, example = '"chosen" and "rejected"', {"prompt": "COLUMN", "chosen": "COLUMN", "rejected": "COLUMN"}
        if objective.example != "pair":
            mark = next((name for name, column in self._columns.items() if column.is_marks), "COLUMN")
            wanted, example = "a column of good and bad marks", self.essentials | self._stated | {"desirable": mark}
        names = quoted({name: None for row in self.head for name in row})
        raise RowError(
            f"{name} needs {wanted}, and the columns are {names}. Say which holds what, by adding a line such as this "
            f'to the recipe:\n  "columns": {as_json(example)}'
        )

    def check(self, values: dict[str, Any]) -> list[str]:
        """Judge a later row as the first were, and name the columns that are new in it."""
        known = len(self._columns)
        if changed := self._add(values):
            self._judge(changed)
        return list(self._columns)[known:] if len(self._columns) > known else []

    @property
    def essentials(self) -> dict[str, Any]:
        """The `columns` that read the rows as they are read now."""
        marks = {"desirable": self.shape.optional["desirable"][0]} if "desirable" in self.shape.optional else {}
        return self.shape.required | marks

    def line(self, columns: dict[str, Any]) -> str:
        return recipe_line(self.source, self.data, columns, {name for row in self._rows for name in row})

    @property
    def _stated(self) -> dict[str, Any]:
        return self.source.columns or {}

    @property
    def _rows(self) -> list[dict[str, Any]]:
        return [*self.head, *self._first.values()]

    def _add(self, values: dict[str, Any]) -> list[str]:
        changed = []
        for name in self._unused(tuple(values)):
            if name not in self._columns and len(self._columns) < MOST_COLUMNS:
                self._columns[name] = guess.Column(name)
            if name in self._columns and self._columns[name].add(values[name]):
                self._first.setdefault(name, values)
                changed.append(name)
        return changed

    def _is_usual(self, mark: str) -> bool:
        return self._columns[mark].says(guess.PREFERENCES)

    def _kinds(self, names: Iterable[str]) -> dict[str, str]:
        source, shape = self.source, self.shape
        if source.columns or source.prompt_template or source.answer_template or shape.name == "tokenized":
            return {}
        filled = [name for name in names if name in self._first and name not in shape.optional.get("desirable", ())]
        kinds = {name: guess.bearing(self._columns[name], not shape.is_chat, self._used(name)) for name in filled}
        if shape.name == "preference":  # Its marks and notes are about the two answers.
            return {
                name: kind
                for name, kind in kinds.items()
                if kind == guess.NOT_TEXT or (kind == guess.PASSAGE and self._columns[name].says(guess.PASSAGES))
            }
        # dataset_format says what the shape is, and not that a rejected answer may be trained.
        return {
            n: kind for n, kind in kinds.items() if kind and (not source.format or kind in (guess.MARK, guess.PAIRED))
        }

    def _used(self, name: str) -> list[str]:
        with suppress(RowError):  # It is reported when the row is encoded.
            row = self.shape.parse(self._first[name], "\n\n")
            texts = [m.get("content", "") for m in row.messages] if isinstance(row, Conversation) else [str(row)]
            return [text.strip() for text in texts]
        return []

    def _judge(self, changed: Iterable[str], objective_suffices: bool = False) -> None:
        if not self._kinds(changed):
            return
        kinds, without = self._kinds(self._columns), self.essentials
        parts = self.shape.parts_among(self._rows)

        def named(kind: str) -> list[str]:
            return [name for name in kinds if kinds[name] == kind]

        wanted = guess.guess_columns(self._rows, {}) if named(guess.ANSWER) else dict(without)
        if (passages := named(guess.PASSAGE)) and "prompt" not in parts:
            wanted["system"] = [*filter(None, [parts.get("system")]), *passages]
        elif passages:
            options = [name for name in passages if self._columns[name].says(guess.OPTIONS)]
            question = filter(None, [parts.get("prompt"), parts.get("input")])
            wanted["prompt"] = [*(name for name in passages if name not in options), *question, *options]
        if thoughts := named(guess.THOUGHT):
            wanted["reasoning"] = thoughts[0]

        choices = {}
        if marks := sorted(named(guess.MARK), key=self._is_usual, reverse=True):
            naming = [self.line(wanted | {"desirable": marks[0]})]
            naming = [] if objective_suffices and not self.data.objective and len(kinds) == 1 else naming
            purposes = {"kto": f'To learn which answers "{marks[0]}" calls good and which bad'}
            purposes["sft"] = f'To train only the answers whose "{marks[0]}" is true'
            for name in ["kto" if self.data.objective == "kto" else "sft"] if self.data.objective else purposes:
                choices[purposes[name]] = ", ".join([f'"objective": "{name}"'] * (not self.data.objective) + naming)
        if wanted != without:
            choices[f"To use {quoted(n for n in kinds if as_json(n) in as_json(wanted))}"] = self.line(wanted)
        if prose := [n for n in named(guess.ANSWER) if (c := self._columns[n]).is_prose and not c.says(guess.ANSWERS)]:
            choices[f"To train {quoted(prose)} as more of the text"] = self.line({"text": [parts["text"], *prose]})
        choices["If the marks mean something else" if marks else "To go without"] = self.line(without)
        if marks and not self._is_usual(marks[0]) and self.data.objective != "kto":  # The likeliest comes first.
            choices = {purpose: line for purpose, line in choices.items() if purpose not in purposes.values()} | choices
        found = "; ".join(f"{quoted([name])} looks like {kind}" for name, kind in kinds.items())
        raise _refusal(f"an unused column may be part of the task: {found}", choices)


def recipe_line(source: Source, data: DataArguments, columns: dict[str, Any], names: Iterable[str]) -> str:
    """What to write in the recipe so that this source has these columns, and the others stay as they are."""
    mended = replace(source, columns=columns)
    with suppress(RowError):
        try:
            detect_shape(names, mended)
        except UserError:  # They are not the parts of the stated format.
            mended = replace(mended, format=None)
    keys: dict[str, Any] = {"dataset_format": None} if mended.format != source.format and data.dataset_format else {}
    if data.sources == [source] and (source.columns, source.format) == (data.columns, data.dataset_format):
        keys["columns"] = columns
    else:
        key, sources = ("dataset", data.sources) if source in data.sources else ("eval_dataset", data.eval_sources)
        keys[key] = [mended if other == source else other for other in sources]
    return as_json(as_written(keys))[1:-1]


def _refusal(problem: str, choices: dict[str, str]) -> RowError:
    lines = "".join(f"\n{purpose}:\n  {line}" for purpose, line in choices.items())
    return RowError(f"{problem}. Add {'one of these lines' if len(choices) > 1 else 'this line'} to the recipe.{lines}")
