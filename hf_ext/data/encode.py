"""Rows to examples: token ids and labels of at most max_length."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from hf_ext.data.conversation import Conversation, Message, UnknownKey, final_answer, thinking_aloud
from hf_ext.data.read.row import MAX_ROW_CHARS, TOO_LONG, Row, RowError
from hf_ext.data.shapes import Shape, Tokenized
from hf_ext.data.spans import Rendered, Renderer, Tools
from hf_ext.data.templates import adds_bos, input_separator, template_advice
from hf_ext.data.words import Text, WordTokenizer
from hf_ext.data.workers import map_chunks
from hf_ext.recipe.objectives import SFT, Objective
from hf_ext.system.errors import UserError

CHUNK_ROWS = 256
CHUNK_CHARS = 1_000_000


class Encoded(NamedTuple):
    """One row of the data. Each window of a text file counts as a row."""

    place: str
    key: int  # a hash of the content, the same under any tokenizer and template; 0 for a row with nothing in it
    length: int  # before any cut
    examples: list[tuple[np.ndarray, np.ndarray]]  # (input_ids, labels); none when the row is dropped
    cut: bool = False
    stops: frozenset[str] | set[str] = frozenset()
    reasoning_removed: int = 0
    mark: int = 0  # unlike `key`, a hash of all in the row that decides its examples; it serves to notice an edit
    prompt_key: int = 0  # like `key`, of what precedes a conversation's first answer; 0 where that is all of `key`
    context_key: int = 0  # like `key`, of what precedes a conversation's last answer; 0 if that is its first
    answer_key: int = 0  # like `key`, of a conversation's last answer
    opening: tuple[str, str] | None = None  # a conversation's system prompt, and its template's variables as JSON
    asked: int = 0  # where a conversation's last trained answer starts, in tokens; 0 unless all of it is there
    answered: int = 0  # where it ends
    desirable: bool = True
    rejected: np.ndarray = np.empty(0, np.int32)  # of a pair, the tokens that take the place of the trained ones
    rejected_key: int = 0


@dataclass
class Encoder:
    tokenizer: Any
    max_length: int
    train_on: str
    processes: int = 1
    marks: bool = False  # Only a stream needs them.
    objective: Objective = SFT

    def __post_init__(self) -> None:
        self.bos = [self.tokenizer.bos_token_id] if adds_bos(self.tokenizer) else []
        self.separator = input_separator(self.tokenizer)
        self.added = self.tokenizer.get_added_vocab()
        self.renderer = lru_cache(maxsize=100)(lambda kwargs: Renderer(self.tokenizer, json.loads(kwargs)))
        self.vocabulary = len(self.tokenizer)
        # Taken after the call in adds_bos, which clears any padding and truncation that an earlier call left set.
        self.definition: str = self.tokenizer.backend_tokenizer.to_str()

    @property
    def settings(self) -> list[Any]:
        """All that decides a row's tokens."""
        tokenizer = self.tokenizer
        roles = [tokenizer.bos_token, tokenizer.eos_token, tokenizer.split_special_tokens]
        return [self.definition, tokenizer.chat_template, roles, self.max_length, self.train_on]

    @cached_property
    def words(self) -> WordTokenizer:
        return WordTokenizer(self.tokenizer)

    def encode_all(self, rows: Iterable[Row], shape: Shape, mapper: Callable = map_chunks) -> Iterator[list[Encoded]]:
        return mapper(partial(self.encode, shape=shape), chunked(rows), self.processes)

    def encode(self, rows: list[Row], shape: Shape) -> list[Encoded]:
        found = self._encode(rows, shape)
        if self.objective.samples:  # A reward needs the whole answer to compare with.
            return [row if row.asked else row._replace(examples=[], cut=False) for row in found]
        if self.objective.example == "pair":
            rejected = self._encode([row._replace(desirable=False) for row in rows], shape)
            return list(map(_paired, found, rejected))
        return found

    def _encode(self, rows: list[Row], shape: Shape) -> list[Encoded]:
        items = []
        try:
            for row in rows:
                parsed = shape.parse(row.values, self.separator, rejected=not row.desirable)
                items.append((*self._item(row, parsed, shape), _mark(parsed) if self.marks else 0, parsed))
            texts = [item.text if isinstance(item, Rendered) else item for _, item, *_ in items]
            encodings = iter(self.words.encode([text for text in texts if isinstance(text, str)]))
            encoded = []
            for row, (key, item, mark, parsed) in zip(rows, items, strict=True):
                if item is None:
                    encoded.append(Encoded(row.place, 0, 0, []))
                elif isinstance(item, Tokenized):
                    encoded.append(self._cut(row, key, item.input_ids, item.labels)._replace(mark=mark))
                elif isinstance(item, str):
                    windows = self._windows(row, key, next(encodings).ids)
                    encoded += [window._replace(mark=window.key if row.piece else mark) for window in windows]
                else:
                    text = next(encodings)
                    answers = list(self.words.overlapping(text, item.spans))
                    whole = self._cut(row, key, *self._mask(answers, text))
                    found = self._traits(parsed, item, answers[-1] if answers else None)
                    encoded.append(whole._replace(mark=mark, desirable=row.desirable, **found))
        except UnknownKey as error:
            raise UserError(f"{row.place}: {error} To go without it, add to the recipe:\n  {shape.as_line}") from None
        except RowError as error:
            raise UserError(f"{row.place}: {error}") from None
        return encoded

    def _item(
        self, row: Row, item: Conversation | Tokenized | str, shape: Shape
    ) -> tuple[int, Rendered | Tokenized | str | None]:
        """The row's key and what to tokenize, or None if it has nothing to train on."""
        if isinstance(item, Tokenized):
            for name, ids in (("input_ids", item.input_ids), ("labels", item.labels[item.labels != -100])):
                if len(bad := ids[(ids < 0) | (ids >= self.vocabulary)]):
                    raise RowError(
                        f'"{name}" holds {bad[0]}, but the tokenizer has {self.vocabulary:,} tokens. '
                        "Use the tokenizer that made this data."
                    )
            return _key(item.input_ids.tobytes()), item if (item.labels[1:] != -100).any() else None
        if isinstance(item, str):
            if self.tokenizer.eos_token_id is None:
                raise UserError("The tokenizer has no EOS token to end a text with. Set tokenizer_name_or_path.")
            return _key(_utf8(item).strip()), item if item.strip() or row.piece else None
        if self.train_on == "last_answer":
            last = max((i for i, message in enumerate(item.messages) if message["role"] == "assistant"), default=-1)
            item = replace(item, answers=[index for index in item.answers if index == last])
        if not item.answers and not (self.train_on == "all" and item.messages):
            return 0, None
        renderer = self.renderer(json.dumps(item.template_kwargs, sort_keys=True, default=str))
        if shape.has("reasoning") and not renderer.shows_reasoning:
            item = replace(item, messages=list(map(thinking_aloud, item.messages)))
        try:
            rendered = renderer.render(item)
        except RowError as error:
            raise RowError(f"{error} {template_advice(renderer, item, shape.template_kwargs)}") from None
        _utf8(rendered.text)
        content = self._content(item.messages, item.tools)
        # Such a tokenizer spells out control tokens in a message, and gives no offsets when it does.
        sanitizes = getattr(self.tokenizer, "sanitize_control_tokens", False)
        if sanitizes and (token := next((each for each in self.tokenizer.all_special_tokens if each in content), None)):
            raise RowError(f"a message holds {token}, which this tokenizer does not allow in text. Remove it.")
        return _key(content.encode(errors="replace")), rendered

    def _traits(self, conversation: Any, rendered: Rendered, last: slice | None) -> dict[str, Any]:
        messages = conversation.messages
        if not last or last.stop > self.max_length or conversation.answers[-1] in conversation.stretches:
            last = slice(0, 0)
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"] or [len(messages)]
        plain = [m | {"content": final_answer(m.get("content", ""))} for m in messages[answers[-1] :][:1]]
        return {
            "stops": rendered.stops,
            "reasoning_removed": rendered.reasoning_removed,
            "prompt_key": self._content_key(messages[: answers[0]]),
            "context_key": self._content_key(messages[: answers[-1]]) if len(answers) > 1 else 0,
            "answer_key": self._content_key(plain),
            "opening": (messages[0]["content"] if messages[0]["role"] == "system" else "", rendered.variables),
            "asked": last.start,
            "answered": last.stop,
        }

    def _content_key(self, messages: list[Message]) -> int:
        return _key(self._content(messages, None).encode(errors="replace"))

    def _content(self, messages: list[Message], tools: Tools) -> str:
        parts = [json.dumps(tools, default=str)] if tools else []
        for message in messages:
            parts += [message["role"], message.get("content", "").strip().replace(self.separator, "\n\n")]
            parts += [str(call["function"]) for call in message.get("tool_calls", ())]
        return "\0".join(parts)

    def _mask(self, answers: list[slice], text: Text) -> tuple[np.ndarray, np.ndarray]:
        if self.train_on == "all":
            return text.ids, text.ids
        labels = np.full(len(text.ids), -100, dtype=np.int32)
        for tokens in answers:
            labels[tokens] = text.ids[tokens]
        return text.ids, labels

    def _cut(self, row: Row, key: int, ids: np.ndarray, labels: np.ndarray) -> Encoded:
        kept = ids[: self.max_length], labels[: self.max_length]
        if not (kept[1][1:] != -100).any():
            return Encoded(row.place, key, len(ids), [])
        return Encoded(row.place, key, len(ids), [kept], cut=len(ids) > self.max_length)

    def _windows(self, row: Row, key: int, tokens: np.ndarray) -> list[Encoded]:
        first, last = row.piece or (True, True)
        bos = self.bos if first and tokens[:1].tolist() != self.bos else []
        eos = [self.tokenizer.eos_token_id] if last and tokens[-1:].tolist() != [self.tokenizer.eos_token_id] else []
        ids = np.concatenate([np.array(part, np.int32) for part in (bos, tokens, eos)])
        cuts = list(range(self.max_length, len(ids), self.max_length))
        if cuts and cuts[-1] == len(ids) - 1 and self.max_length > 2:
            cuts[-1] -= 1  # A window of one token predicts nothing.
        windows = [(window, window) for window in np.split(ids, cuts)]
        stops = {self.tokenizer.eos_token}
        if row.piece:
            return [Encoded(row.place, _key(w[0].tobytes()), len(w[0]), [w], stops=stops) for w in windows]
        return [Encoded(row.place, key, len(ids), windows, stops=stops)]


def _paired(chosen: Encoded, rejected: Encoded) -> Encoded:
    """One example, trained from the start of the answer or, as in TRL, from where the two part if that is earlier."""
    both = chosen._replace(length=max(chosen.length, rejected.length), rejected_key=rejected.key, examples=[])
    if not rejected.key or chosen.prompt_key != rejected.prompt_key:
        return Encoded(chosen.place, 0, 0, [])
    if not (chosen.examples and rejected.examples):
        return both._replace(cut=False)
    (good, start), (bad, other_start) = (answer_in(*row.examples[0]) for row in (chosen, rejected))
    if np.array_equal(good, bad):
        return both._replace(cut=False, key=chosen.key * chosen.cut)
    start = min(start, other_start)
    start = int(np.append(good[:start] != bad[:start], True).argmax())
    labels = np.where(np.arange(len(good)) < start, np.int32(-100), good)
    return both._replace(examples=[(good, labels)], rejected=bad[start:], cut=chosen.cut or rejected.cut)


def answer_in(ids: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, int]:
    """An example's ids up to its last trained one, and the place of its first."""
    trained = np.flatnonzero(labels != -100)
    return ids[: trained[-1] + 1], int(trained[0])


def _key(content: bytes) -> int:
    return xxhash.xxh3_64_intdigest(content) or 1


def _mark(item: Conversation | Tokenized | str) -> int:
    """Made without the template, since some write today's date."""
    if isinstance(item, Tokenized):
        return _key(item.input_ids.tobytes() + item.labels.tobytes())
    if isinstance(item, Conversation):
        rare = filter(None, [item.template_kwargs, item.stretches])
        item = json.dumps([item.messages, item.answers, item.tools, *rare], default=str)
    return _key(item.encode(errors="replace"))


def _utf8(text: str) -> bytes:
    if len(text) > MAX_ROW_CHARS:
        raise RowError(TOO_LONG)
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise RowError(f"the text holds {half}, which is half of a character. Mend or remove it.") from None


def chunked(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk: list[Row] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += row.size
        if len(chunk) == CHUNK_ROWS or size >= CHUNK_CHARS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
