"""What a row's columns mean. Every instruction shape becomes a Conversation."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hf_ext.data.conversation import Conversation, as_text, conversation_from, decoded, messages_from
from hf_ext.data.read.row import RowError
from hf_ext.recipe.keys import did_you_mean
from hf_ext.system.errors import UserError

# The column names that each part of a row goes by. Any of them also names the part in `columns`.
PARTS = {
    "messages": ["messages", "conversations", "conversation"],
    "prompt": ["prompt", "instruction", "question", "query", "problem"],
    "completion": ["completion", "response", "output", "answer", "solution"],
    "input": ["input", "context"],
    "system": ["system", "system_prompt", "system_message"],
    "history": ["history"],
    "tools": ["tools", "functions"],
    "text": ["text"],
    "input_ids": ["input_ids"],
    "labels": ["labels"],
    "attention_mask": ["attention_mask"],
    "loss_mask": ["loss_mask", "completion_mask", "assistant_masks"],
}
_PAIR_EXTRAS = ["input", "system", "history", "tools"]
# Each shape's required parts under their usual names, and its optional parts; in the order of detection.
SHAPES = {
    "tokenized": ({"input_ids": "input_ids"}, ["labels", "attention_mask", "loss_mask"]),
    "messages": ({"messages": "messages"}, ["system", "tools"]),
    "sharegpt": ({"messages": "conversations"}, ["system", "tools"]),
    "prompt_completion": ({"prompt": "prompt", "completion": "completion"}, _PAIR_EXTRAS),
    "alpaca": ({"prompt": "instruction", "completion": "output"}, _PAIR_EXTRAS),
    "dolly": ({"prompt": "instruction", "completion": "response"}, _PAIR_EXTRAS),
    "orca": ({"prompt": "question", "completion": "response"}, _PAIR_EXTRAS),
    "question_answer": ({"prompt": "question", "completion": "answer"}, _PAIR_EXTRAS),
    "text": ({"text": "text"}, []),
}


@dataclass(frozen=True)
class Tokenized:
    input_ids: np.ndarray
    labels: np.ndarray


def plain(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


@dataclass(frozen=True)
class Shape:
    name: str
    required: dict[str, str]  # part: column
    optional: dict[str, list[str]]  # part: the columns that may hold it
    named: frozenset[str]  # the columns as the recipe spells them, which settles a tie between spellings
    _found: dict[tuple[str, ...], dict[str, str]] = field(default_factory=dict, compare=False, repr=False)

    @property
    def is_chat(self) -> bool:
        return self.name not in ("text", "tokenized")

    def parse(self, values: dict[str, Any], input_separator: str) -> Conversation | Tokenized | str:
        names = tuple(values)
        if (columns := self._found.get(names)) is None:
            columns = self._locate(names)
            if len(self._found) < 1000:
                self._found[names] = columns
        parts = {part: values[column] for part, column in columns.items()}
        if self.name == "text":
            return as_text(parts["text"], "the text")
        if self.name == "tokenized":
            return _tokenized(parts)
        messages = messages_from(parts["messages"]) if "messages" in parts else _pair(parts, input_separator)
        return conversation_from(messages, parts.get("system"), parts.get("tools"), self.name == "sharegpt")

    def unused(self, names: Iterable[str]) -> list[str]:
        wanted = {plain(column) for columns in (self.required.values(), *self.optional.values()) for column in columns}
        return [name for name in names if name.strip() and plain(name) not in wanted]

    def _locate(self, names: tuple[str, ...]) -> dict[str, str]:
        columns = {}
        for part, wanted in [*((part, [column]) for part, column in self.required.items()), *self.optional.items()]:
            found = [name for name in names if plain(name) in map(plain, wanted)]
            found = [name for name in found if name in self.named] or found
            if len(found) > 1:
                raise RowError(f'the columns {quoted(found)} could each be the {part}. Rename one, or set "columns".')
            if found:
                columns[part] = found[0]
            elif part in self.required:
                raise RowError(f'the row has no "{wanted[0]}", which {self.name} rows need. It has {quoted(names)}.')
        return columns


def detect_shape(names: Iterable[str], format: str | None, columns: dict[str, Any] | None) -> Shape:
    """The shape that these column names make, given what the recipe says."""
    names = list(names)
    stated = {_part_named(part): column for part, column in (columns or {}).items()}
    given = {part: column for part, column in stated.items() if column is not None}
    left_out = stated.keys() - given.keys()
    present = {plain(name) for name in names}
    for column in given.values():
        if plain(column) not in present:
            raise RowError(f'"columns" names "{column}", but the columns here are {quoted(names)}.')
    free = present - {plain(column) for column in given.values()}
    fitting = [name for name in ([format] if format else SHAPES) if set(given) <= {*SHAPES[name][0], *SHAPES[name][1]}]
    fitting = [name for name in fitting if left_out.isdisjoint(SHAPES[name][0])]
    if not fitting:
        raise UserError(f'"columns" has {quoted(stated)}, which are not the parts of {format or "any one"} shape.')

    def build(name: str, by_any_name: bool) -> Shape | None:
        required = {}
        for part, usual in SHAPES[name][0].items():
            found = [column for column in (PARTS[part] if by_any_name else [usual]) if column in free]
            if by_any_name and part == "prompt" and not found and "input" in free:
                found = ["input"]
            if part not in given and len(found) != 1:
                return None
            required[part] = given.get(part) or found[0]
        taken = {plain(column) for column in [*required.values(), *given.values()]}
        optional = {
            part: [given[part]] if part in given else [column for column in PARTS[part] if column not in taken]
            for part in SHAPES[name][1]
            if part not in left_out
        }
        return Shape(name, required, optional, frozenset(given.values()))

    # Instruction sets often carry a rendered "text" column too, so text is the last resort.
    attempts = [(name, by_any_name) for by_any_name in (False, True) for name in fitting]
    for name, by_any_name in sorted(attempts, key=lambda attempt: attempt[0] == "text"):
        if shape := build(name, by_any_name):
            return shape
    raise RowError(
        f"the columns {quoted(names)} make no {format or 'known'} shape. Say which holds what, by adding a line "
        f'such as this to the recipe: "columns": {json.dumps(_suggestion(names, format), ensure_ascii=False)}'
    )


def _part_named(name: str) -> str:
    for part, spellings in PARTS.items():
        if plain(name) in spellings:
            return part
    hint = did_you_mean(plain(name), [word for words in PARTS.values() for word in words])
    raise UserError(f'"columns" has the key "{name}".{hint} Its keys are parts of a row: {", ".join(PARTS)}.')


def _suggestion(names: list[str], format: str | None) -> dict[str, str]:
    left = [name.strip() for name in names if name.strip()]
    suggestion = {}
    for part in SHAPES[format or ("text" if len(left) == 1 else "prompt_completion")][0]:
        likely = [name for name in left if any(word in plain(name) for word in PARTS[part])]
        suggestion[part] = (likely or left or ["COLUMN"])[0]
        left = [name for name in left if name != suggestion[part]]
    return suggestion


def quoted(names: Iterable[str]) -> str:
    shown = ", ".join(json.dumps(name.strip()[:60], ensure_ascii=False) for name in list(names)[:30])
    return shown.encode(errors="replace").decode() or "none"


def _pair(parts: dict[str, Any], input_separator: str) -> list[dict[str, Any]]:
    def turns(part: str, role: str) -> list[dict[str, Any]]:
        value, extra = parts[part], as_text(parts.get("input"), "the input") if role == "user" else ""
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            if extra.strip():
                raise RowError(
                    "the prompt is a list of messages, which leaves the input no place. "
                    'Put it in a message, or leave it out with "columns": {"input": null}.'
                )
            return messages_from(value)
        text = as_text(value, f"the {part}")
        if extra.strip():
            text = text + input_separator + extra if text else extra
        return [{"role": role, "content": text}]

    history = decoded(parts.get("history") or [], "the history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RowError("the history must be a list of [question, answer] pairs.")
    earlier = [
        {"role": role, "content": as_text(text, "the history")}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    prompt = [{**m, "weight": 0} if m["role"] == "assistant" else m for m in turns("prompt", "user")]
    if not any(message.get("content", "").strip() for message in prompt) and not parts.get("system"):
        return []  # An answer to nothing: the row is dropped.
    return earlier + prompt + turns("completion", "assistant")


def _tokenized(parts: dict[str, Any]) -> Tokenized:
    arrays = {}
    for part, value in parts.items():
        if value is None and part != "input_ids":
            continue
        value = decoded(value, f'"{part}"')
        if not isinstance(value, list) or not set(map(type, value)) <= {int, bool}:
            raise RowError(f'"{part}" must be a list of whole numbers.')
        if value and not -(2**31) < min(value) <= max(value) < 2**31:
            raise RowError(f'"{part}" holds a number that is no token id.')
        arrays[part] = np.array(value, dtype=np.int32)
        if len(value) != len(arrays["input_ids"]):
            raise RowError(f'"{part}" has {len(value)} entries and "input_ids" has {len(arrays["input_ids"])}.')
    ids = arrays["input_ids"]
    labels = np.where(arrays.get("loss_mask", 1) != 0, arrays.get("labels", ids), -100)
    real = arrays.get("attention_mask", np.ones_like(ids)) != 0
    return Tokenized(ids[real], labels[real])
