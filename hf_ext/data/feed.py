"""A source, opened: its files, its shape and its rows."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from hf_ext.data import cells
from hf_ext.data.cells import MISSING, Template, as_mark, is_blank, look_up, opened, quoted
from hf_ext.data.conversation import is_answered, is_chat
from hf_ext.data.detect import detect_shape, stated_parts, unknown_name
from hf_ext.data.encode import chunked
from hf_ext.data.guess import ANSWERS, Column, guess_columns
from hf_ext.data.leftovers import Leftovers, recipe_line
from hf_ext.data.prompting import SYSTEM, UNASKED, Prompting
from hf_ext.data.read.row import Row, RowError
from hf_ext.data.read.sources import DataFile
from hf_ext.data.shapes import Shape, names_in
from hf_ext.recipe.fields import DataArguments, Source
from hf_ext.recipe.objectives import SFT, objective_named
from hf_ext.system.console import say
from hf_ext.system.errors import UserError

SEARCHED_ROWS = 1_000_000  # for a column that the recipe names and the first rows lack
# A stored run's fingerprint lists the columns that its release looked for, which these were not among.
_NOT_IN_IDENTITY = {"system_instruction", "systeminstruction", "toolconfig", "chat_template_kwargs"}


@dataclass
class Feed:
    name: str
    source: Source
    files: list[DataFile]
    for_eval: bool
    data: DataArguments
    _said: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.objective = objective_named(self.data.objective)

    @cached_property
    def head(self) -> list[Row]:
        """The first rows, and the first to have each name that the recipe uses."""
        with closing(self._read([], self.files[:1])) as rows:
            head = next(chunked(rows))
        wanted = {name for how in stated_parts(self.source).values() if how for name in names_in(how)}
        wanted = {name for name in wanted if not any(_has(row, name) for row in head)}
        with closing(self._read([], self.files)) as rows:
            for row in itertools.islice(rows, SEARCHED_ROWS if wanted else 0):
                if found := {name for name in wanted if _has(row, name)}:
                    head.append(row)
                    if not (wanted := wanted - found):
                        break
        return head

    @cached_property
    def columns(self) -> dict[str, Any]:
        """Each with the first of its values that is not blank, since any one row may lack it."""
        columns: dict[str, Any] = {}
        for row in self.head:
            columns |= {name: value for name, value in row.values.items() if is_blank(columns.get(name))}
        return columns

    @cached_property
    def shape(self) -> Shape:
        data = self.data
        try:
            shape = self._detect()
            shape = replace(shape, system_prompt=data.system_prompt, template_kwargs=data.chat_template_kwargs or {})
            shape = replace(shape, asks=self.objective.samples)
            leftovers = Leftovers(shape, self.source, data, [row.values for row in self.head])
            leftovers.require(self.objective)
            return replace(leftovers.shape, as_line=leftovers.line(leftovers.essentials))
        except RowError as error:
            raise UserError(f"{self.files[0].name}: {error}") from None

    @property
    def identity(self) -> list[Any]:
        """What decides how its files' rows become examples. Stored runs are recognized by it."""
        shape = self.shape
        kept = {part: [c for c in names if c not in _NOT_IN_IDENTITY] for part, names in shape.optional.items()}
        optional = {part: names for part, names in kept.items() if names or part not in _NOT_IN_IDENTITY}
        more: dict[str, Any] = {
            part: {"template": how.text} if isinstance(how, Template) else how for part, how in shape.made.items()
        }
        if shape.is_chat:
            more |= {"system_prompt": shape.system_prompt, "chat_template_kwargs": shape.template_kwargs}
        more["objective"] = self.objective is not SFT and self.data.objective
        return [shape.required, optional, *([part, how] for part, how in more.items() if how)]

    def prompting(self, shared: dict[str, Any], input_separator: str) -> Prompting:
        """`shared` is what the rows of all the run's sources have in common."""
        shape, source = self.shape, self.source
        stated = {part: how for part, how in stated_parts(source).items() if not isinstance(how, Template)}
        return Prompting(
            system_prompt=shared.get(SYSTEM) or shape.system_prompt,
            chat_template_kwargs=shape.template_kwargs | {k: v for k, v in shared.items() if k != SYSTEM},
            prompt_template=source.prompt_template,
            answer_template=source.answer_template,
            format="sharegpt" if shape.name == "sharegpt" else None,
            columns={**shape.required, **stated},
            sparse=[name for name in shape.fields if not all(_has(row, name) for row in self.head)],
            input_separator=input_separator,
        )

    @property
    def notes(self) -> list[str]:
        unused = self.shape.unused(self.columns)
        empty = [name for name in self.shape.fields if "." not in name and is_blank(look_up(self.columns, name))]
        notes = [f"{self.name}: read as {self.shape.name}, without {quoted(unused)}."] if unused else []
        return notes + [f'{self.name}: the recipe uses "{name}", which is empty in the first rows.' for name in empty]

    def rows(self, notes: list[str], files: list[DataFile] | None = None) -> Generator[Row, None, None]:
        shape = self.shape
        leftovers = Leftovers(shape, self.source, self.data, [row.values for row in self.head])
        judged = len(self.head) if not files or files[0] is self.files[0] else 0
        mark = shape.made.get("desirable") or next(iter(shape.optional.get("desirable", [])), None)
        nested = [name for name in shape.fields if "." in name]
        keeps_bad = self.objective.example == "marked answer"
        left_out = read = 0
        for number, whole in enumerate(self._read(notes, files or self.files)):
            try:
                if number >= judged and (late := leftovers.check(whole.values)):
                    self._note(f"{self.name}: read without {quoted(late)}, first seen in {whole.place}.", notes)
                for row in _spread(whole, nested) if nested else (whole,):
                    read += 1
                    marked = _mark_of(row, mark) if isinstance(mark, str) else True
                    if marked is (None if keeps_bad else False):
                        left_out += 1
                    elif keeps_bad and shape.name == "preference":
                        yield from (row, row._replace(desirable=False))
                    else:
                        yield row._replace(desirable=False) if marked is False else row
            except RowError as error:
                raise UserError(f"{whole.place}: {error}") from None
        why = f'"{mark}" is {"empty" if keeps_bad else "false"}'
        if left_out == read:
            raise UserError(f"{self.name}: {why} in every row, which leaves nothing to train on.")
        if left_out:
            self._note(f"{self.name}: {left_out:,} of {read:,} rows are left out, since {why}.", notes)

    def _note(self, note: str, notes: list[str]) -> None:
        """A stream has been summarized by the time that most of it is read."""
        if not self.data.streaming:
            notes.append(note)
        elif note not in self._said:
            self._said.add(note)
            say(note)

    def _read(self, notes: list[str], files: list[DataFile]) -> Generator[Row, None, None]:
        for file in files:
            yield from file.rows(self.source, self._is_header, notes)

    def _is_header(self, names: list[str]) -> bool:
        with suppress(RowError):
            return bool(detect_shape(names, self.source, by_rarer_names=False))  # "q,a" may be a row.
        return False

    def _detect(self) -> Shape:
        source, columns, stated = self.source, self.columns, stated_parts(self.source)
        shape = detect_shape(columns, source)
        chats = {name: chat for name, value in columns.items() if is_chat(chat := opened(value))}
        whole = [name for name, chat in chats.items() if isinstance(chat, list) and chat[1:] and is_answered(chat)]
        if not (shape or stated or source.format) and len(whole) == 1:  # Messages are known under any name.
            shape = detect_shape(columns, replace(source, columns={"messages": whole[0]}))
            shape = shape and replace(shape, settled=False)
        if not shape and self.objective.samples and "completion" not in stated:  # The scorer may need no answer.
            asking = replace(source, columns=(source.columns or {}) | {"completion": UNASKED})
            if shape := detect_shape([*columns, UNASKED], asking):
                required = {part: name for part, name in shape.required.items() if part != "completion"}
                shape = replace(shape, required=required, settled=bool(stated))
        if not shape:
            problem = f"the columns {quoted(columns)} make no {source.format or 'known'} shape"
        elif not (problem := self._misfit(shape, chats)):
            return shape
        if columns.keys() >= {"role", "content"}:
            raise RowError('each row is one message. Write each conversation as {"messages": [...]}.')
        known = {part: names_in(how) if isinstance(how, Template) else how for part, how in stated.items()}
        guess = guess_columns([row.values for row in self.head], known)
        guess = {part: how for part, how in guess.items() if not isinstance(stated.get(part), Template)}
        line = recipe_line(source, self.data, guess, columns)
        raise RowError(f"{problem}. Say which holds what, by adding a line such as this to the recipe:\n  {line}")

    def _misfit(self, shape: Shape, chats: dict[str, Any]) -> str:
        """How the values differ from what the columns' names promise."""
        for how in shape.made.values():
            for name in names_in(how):
                if not any(_has(row, name) for row in self.head):
                    raise unknown_name(name, how, list(self.columns))
        if shape.name == "preference":
            return ""
        for part, name in shape.parts_among(row.values for row in self.head).items():
            is_data = isinstance(self.columns.get(name), list | dict) and self.columns[name] and name not in chats
            if is_data and part in ("prompt", "completion", "input", "text") and name not in shape.named:
                return f"{quoted([name])} holds a list or an object, where text is needed"
            if part == "messages" and name in chats and not is_answered(chats[name]) and not shape.settled:
                others = [other for other in shape.unused(self.columns) if not is_blank(self.columns[other])]
                if answers := [other for other in others if Column(other).says(ANSWERS)]:
                    return f"the conversation ends without an answer, which may be in {quoted(answers)}"
        return ""


def _spread(row: Row, names: list[str]) -> Iterator[Row]:
    rows = [row.values]
    for name in names:
        rows = [inner for values in rows for inner in cells.spread(values, name)]
    return (row._replace(values=values, size=row.size // len(rows)) for values in rows)


def _has(row: Row, name: str) -> bool:
    return any(look_up(values, name) is not MISSING for values in cells.spread(row.values, name))


def _mark_of(row: Row, name: str) -> bool | None:
    value = look_up(row.values, name)
    if (mark := as_mark(value)) is None and not is_blank(value):
        raise RowError(f'"{name}" is {cells.as_json(value)[:60]}, but a mark is true or false, 1 or 0, or up or down.')
    return mark
