"""What a row's columns mean. Every instruction shape becomes a Conversation."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hf_ext.data import cells
from hf_ext.data.blocks import read_blocks, tools_from
from hf_ext.data.cells import Template, as_text, decoded, is_blank, opened, plain, quoted
from hf_ext.data.conversation import Conversation, Message, conversation_from, is_chat, messages_from, untrained
from hf_ext.data.read.row import RowError

ANSWERS = ("completion", "chosen")
NO_ANSWER = "(no answer)"  # stands where the rows have none, so that the template shows where one would begin
_TRANSCRIPT = re.compile(r"\n\n(Human|Assistant): ?")


@dataclass(frozen=True)
class Tokenized:
    input_ids: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Shape:
    name: str
    required: dict[str, str]  # part: column
    optional: dict[str, list[str]]  # part: the columns that may hold it
    named: frozenset[str]  # the columns as the recipe spells them, which settles a tie between spellings
    made: dict[str, str | list[str] | Template]  # part: a nested name, a list of columns, or a template
    settled: bool = False  # The recipe says what to use, so the rest may be left out.
    as_line: str = ""  # the line of a recipe that would settle it as it is
    system_prompt: str | None = None
    asks: bool = False  # A row may be a prompt alone.
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    _found: dict[tuple[str, ...], dict[str, str]] = field(default_factory=dict, compare=False, repr=False)

    @property
    def is_chat(self) -> bool:
        return self.name not in ("text", "tokenized")

    @property
    def fields(self) -> list[str]:
        """The names that the made parts are made from."""
        return list(dict.fromkeys(name for how in self.made.values() for name in names_in(how)))

    def has(self, part: str) -> bool:
        return part in self.optional or part in self.made

    def parse(
        self, values: dict[str, Any], input_separator: str, rejected: bool = False
    ) -> Conversation | Tokenized | str:
        """Of a pair of answers, the chosen one or the `rejected`."""
        parts = {part: values[column] for part, column in self._locate(tuple(values)).items()}
        for part, how in self.made.items():
            if isinstance(how, Template):
                parts[part] = how.fill(values)
            elif isinstance(how, list):
                parts[part] = cells.joined(values, how, part in ANSWERS)
            else:
                parts[part] = None if (value := cells.look_up(values, how)) is cells.MISSING else value
        if self.name == "text":
            return as_text(parts["text"], "the text")
        if self.name == "tokenized":
            return _tokenized(parts)
        if isinstance(request := parts.get("input"), dict) and "messages" in request:  # OpenAI's preference rows
            parts = {**parts, **request, "input": None}
        if rejected and "chosen" in parts:
            parts["chosen"] = "" if is_blank(parts.get("rejected")) else parts["rejected"]
        elif self.asks and parts.keys().isdisjoint(ANSWERS):
            parts["completion"] = NO_ANSWER
        messages = self._messages(parts, input_separator)
        if self.asks and messages and messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": NO_ANSWER})
        if "chosen" in parts or "desirable" in parts or self.asks:  # Only the last answer is judged.
            messages = untrained(messages[:-1]) + messages[-1:]
        if "reasoning" in parts and messages and not is_blank(parts["reasoning"]):
            messages[-1]["reasoning_content"] = cells.written(parts["reasoning"], False)
        asked = [message for message in messages if message["role"] in ("user", "tool")]
        if not any(m["content"].strip() for m in asked or messages if m["role"] != "assistant"):
            messages = untrained(messages)  # Nothing is asked in it.
        return conversation_from(
            self._with_system(messages, parts.get("system")),
            self.settled,
            tools=tools_from(parts["tools"], self.name == "sharegpt") if "tools" in parts else None,
            template_kwargs=self.template_kwargs | _template_kwargs(parts.get("chat_template_kwargs")),
        )

    def unused(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        wanted = {plain(column) for columns in (self.required.values(), *self.optional.values()) for column in columns}
        used = {cells.column_of(names, name) for name in self.fields}
        return [name for name in names if name.strip() and plain(name) not in wanted and name not in used]

    def _locate(self, names: tuple[str, ...]) -> dict[str, str]:
        """The column of each part that a row with these names has."""
        if (columns := self._found.get(names)) is not None:
            return columns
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
        if len(self._found) < 1000:
            self._found[names] = columns
        return columns

    def parts_among(self, rows: Iterable[dict[str, Any]]) -> dict[str, str]:
        """The column of each part that any of these rows has. A faulty row is reported when it is encoded."""
        parts: dict[str, str] = {}
        for names in dict.fromkeys(map(tuple, rows)):
            with suppress(RowError):
                parts = self._locate(names) | parts
        return self.required | parts

    def _messages(self, parts: dict[str, Any], input_separator: str) -> list[Message]:
        if self.name != "preference" and "messages" in parts:
            return messages_from(parts["messages"])
        chosen = parts.get("chosen")
        if isinstance(chosen, str) and not parts.get("prompt") and _TRANSCRIPT.match(chosen):  # Anthropic's HH
            _, *said = _TRANSCRIPT.split(chosen)
            return messages_from([{"role": r, "content": text} for r, text in zip(said[::2], said[1::2], strict=True)])
        answer = self._turns("chosen" if "chosen" in parts else "completion", parts, "assistant")
        if "chosen" in parts and answer[0]["role"] != "assistant":  # It repeats the prompt.
            return answer
        if "messages" in parts:
            earlier = messages_from(parts["messages"])
            return (earlier[:-1] if earlier and earlier[-1]["role"] == "assistant" else earlier) + answer
        prompt = self._turns("prompt", parts, "user")
        if (extra := self._text("input", parts)).strip():
            if is_chat(opened(parts.get("prompt"))):
                raise RowError(
                    "the prompt is a list of messages, which leaves the input no place. "
                    'Put it in a message, or leave it out with "columns": {"input": null}.'
                )
            text = prompt[0]["content"]
            prompt[0]["content"] = text + input_separator + extra if text else extra
        if prompt[-1]["role"] == "user" and not prompt[-1]["content"].strip():
            return []  # An answer to nothing: the row is dropped.
        return (_history(parts["history"]) if "history" in parts else []) + untrained(prompt) + answer

    def _turns(self, part: str, parts: dict[str, Any], role: str) -> list[Message]:
        value = parts.get(part)
        if self.name == "preference" or self.required.get("prompt") in self.named and part == "prompt":
            value = opened(value)
        if not isinstance(value, str) and is_chat(value):
            return messages_from(value if isinstance(value, list) else [value])
        return [{"role": role, "content": self._text(part, parts)}]

    def _text(self, part: str, parts: dict[str, Any]) -> str:
        """A list or an object is taken only from a column that the recipe names."""
        if isinstance(value := parts.get(part, ""), str):
            return value
        if part in self.made or self.required.get(part, self.optional.get(part, [""])[0]) in self.named:
            return cells.written(value, part in ANSWERS)
        return as_text(value, f"the {part}")

    def _with_system(self, messages: list[Message], own: Any) -> list[Message]:
        text = read_blocks(own, "the system prompt").text if own is not None else ""
        if self.system_prompt and not text.strip():
            messages = [message for message in messages if message["role"] != "system" or message["content"].strip()]
            text = "" if messages and messages[0]["role"] == "system" else self.system_prompt
        system = [{"role": "system", "content": text}]
        return system + messages if text.strip() and messages and messages[:1] != system else messages


def names_in(how: str | list[str] | Template) -> list[str]:
    return how.names if isinstance(how, Template) else how if isinstance(how, list) else [how]


def _history(value: Any) -> list[Message]:
    history = decoded(value or [], "the history")
    if not is_chat(history):
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise RowError("the history must be a list of [question, answer] pairs.")
        history = [{"question": question, "answer": answer} for question, answer in history]
    return messages_from(history)


def _template_kwargs(value: Any) -> dict[str, Any]:
    if not value:
        return {}
    if not isinstance(value := decoded(value, '"chat_template_kwargs"'), dict):
        raise RowError('"chat_template_kwargs" must be an object, such as {"enable_thinking": false}.')
    return {name: entry for name, entry in value.items() if entry is not None}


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
