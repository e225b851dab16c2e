"""A row's values: as text, by a nested name, joined, and filled into a template."""

import datetime
import decimal
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from hf_ext.data.read.json_rows import DECODER, TOO_DEEP, WrittenFloat, check_depth
from hf_ext.data.read.row import RowError

MISSING: Any = object()
_GOOD = ["👍", "up", "thumbs_up", "thumb_up", "+1", "yes", "y", "good", "like", "liked", "positive"]
_BAD = ["👎", "down", "thumbs_down", "thumb_down", "-1", "no", "n", "bad", "dislike", "disliked", "negative"]
_MARKS = {word.replace("_", ""): word in _GOOD for word in _GOOD + _BAD}
_PIECE = re.compile(r"(\$*)\{(?!\{) *(\w[^{}\":,\n]*?) *\}|\{\{?|\}|[^{}]")


@lru_cache(maxsize=10_000)
def plain(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def quoted(names: Iterable[str]) -> str:
    shown = ", ".join(json.dumps(name.strip()[:60], ensure_ascii=False) for name in list(names)[:30])
    return shown.encode(errors="replace").decode() or "none"


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value) if value == value else ""  # pandas writes a missing value as NaN
    kind = "an object" if isinstance(value, dict) else f"a {type(value).__name__}"
    raise RowError(f"{what} is {kind}, where text is needed. Write it as a string.")


def as_flag(value: Any) -> bool | None:
    """True or false, however a file spells it. None for anything else."""
    if isinstance(value, str):
        return {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}.get(plain(value[:9]))
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def as_mark(value: Any) -> bool | None:
    """A flag, or a thumb as people type it."""
    text = re.sub("[ _\ufe0f\U0001f3fb-\U0001f3ff]|(?<=s)-|\\.0$", "", str(value)[:20].strip().lower())
    return _MARKS.get(text, as_flag(value))


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, MISSING, [], {}) or value != value


def decoded(value: Any, what: str) -> Any:
    """Lists and objects arrive as JSON text from CSV cells and from many Hub data sets."""
    if not isinstance(value, str):
        return value
    try:
        value = DECODER.decode(value)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError as error:
        raise RowError(f"{what} is text that is not valid JSON ({error}).") from None
    check_depth(value)
    return value


def opened(value: Any) -> Any:
    """The list or object that a text spells, or else the value itself."""
    if isinstance(value, str) and value[:1] in ("[", "{"):
        with suppress(RowError):
            return decoded(value, "")
    return value


def column_of(values: Iterable[str], name: str) -> str | None:
    """The column that a name such as "Best Answer" or "answers.text.0" lies in."""
    wanted = (plain(name), plain(name.partition(".")[0]))
    return name if name in values else next((key for one in wanted for key in values if plain(key) == one), None)


def look_up(value: Any, name: str) -> Any:
    first, _, rest = name.partition(".")
    value = opened(value)
    if isinstance(value, dict) and (key := column_of(value, name)) is not None:
        value, rest = value[key], "" if plain(key) == plain(name) else rest
    elif isinstance(value, list) and first.isdecimal():
        if int(first) >= len(value):
            return None
        value = value[int(first)]
    else:
        return MISSING
    return look_up(value, rest) if rest else value


def spread(value: Any, name: str) -> Iterator[Any]:
    """Where a name leads through a list without a number, a copy of the value for each of that list's entries."""
    first, _, rest = name.partition(".")
    if isinstance(value, list) and not first.isdecimal():
        for entry in value or [None]:
            yield from spread(entry, name)
    elif isinstance(value, dict) and rest and (key := column_of(value, first)) is not None:
        yield from ({**value, key: inner} for inner in spread(value[key], rest))
    else:
        yield value


def written(value: Any, is_answer: bool) -> str:
    """A list or an object is JSON, except that a prompt has a list of texts one to a line."""
    if isinstance(value, list) and not is_answer and not any(isinstance(entry, list | dict) for entry in value):
        return "\n".join(as_text(entry, "an entry") for entry in value)
    if isinstance(value, list | dict):
        return as_json(value)
    return "" if value is MISSING else as_text(value, "a value")


def joined(values: dict[str, Any], names: list[str], is_answer: bool) -> str:
    """A JSON object as an answer, and else "Name: value" lines. Empty if all the values are."""
    labels = [re.sub(r"(\.\d+)+$", "", name).rpartition(".")[2] for name in names]
    labels = labels if len(set(labels)) == len(names) and all(labels) else names
    found = {label: look_up(values, name) for label, name in zip(labels, names, strict=True)}
    filled = {label: value for label, value in found.items() if not is_blank(value)}
    if is_answer:
        return as_json({k: v if v is not MISSING and v == v else None for k, v in found.items()}) if filled else ""
    return "\n".join(f"{label}: {written(value, False)}" for label, value in filled.items())


class Template:
    """Text with {names}. `{{` is a brace, as is the `}}` that closes it, and braces around no name are text."""

    def __init__(self, text: str, key: str) -> None:
        self.text, self.is_answer = text, key == "answer_template"
        self.names: list[str] = []
        self._between = [""]
        closers: list[str] = []
        at = 0
        while match := _PIECE.match(text, at):
            piece, at = match[0], match.end()
            if match[1] == "$":
                mended = text[: match.start()] + text[match.start() + 1 :]
                raise RowError(
                    f"{key} holds {piece}, but a template takes no variables. For a dollar sign before a column's "
                    f'value write ${piece}. For the value alone:\n  "{key}": {as_json(mended)}'
                )
            if match[2]:
                self._between[-1] += match[1][1:]
                self._between.append("")
                self.names.append(match[2])
                continue
            if piece[0] == "{":
                closers.append("}" * len(piece))
            elif piece == "}" and closers and closers.pop() == text[at - 1 : at + 1]:
                at += 1
            self._between[-1] += piece[0]
        if not self.names:
            raise RowError(f"{key} names no column, so all rows would be alike. Write a column as {{name}}.")

    def fill(self, values: dict[str, Any]) -> str:
        """Empty if all its values are."""
        texts = [written(look_up(values, name), self.is_answer) for name in self.names]
        if not any(map(str.strip, texts)):
            return ""
        return "".join(before + text for before, text in zip(self._between, [*texts, ""], strict=True))
