"""What a column probably is, from its name and values. A guess only ever stops a run or goes into advice."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hf_ext.data.cells import as_flag, as_json, is_blank, opened, plain
from hf_ext.data.conversation import MEDIA, is_chat
from hf_ext.data.detect import PARTS, RARER

MOST_LABELS = 30
# Words in a column's name. The answers are in the order of their likelihood.
_ANSWERS = "best completion response solution output answer answerkey correct target gold ideal reply label sentiment "
ANSWERS = (_ANSWERS + "intent class emotion summary highlights abstract translation sql code cop category").split()
QUESTIONS = {*PARTS["prompt"], *RARER["prompt"], "title", "headline"}
_PASSAGES = "passage body article document paragraph story content context background schema table evidence support"
PASSAGES = {*_PASSAGES.split(), "knowledge", "premise", "input", "option", "choice"}
REASONING = {"reasoning", "rationale", "cot", "thinking", "think", "thought", "explanation", "solution", "scratchpad"}
_METADATA = (
    "id idx index uid uuid hash url link source src origin original date time timestamp year created updated author "
    "annotator lang language split subset dataset meta metadata file filename path version license type kind format "
    "model count len length num score start end offset note comment title name topic domain level difficulty unnamed"
)
METADATA = set(_METADATA.split())
NEVER_SHOWN = {"incorrect", "wrong", "rejected", "distractor"}
_PREFERENCES = (
    "label desirable kto thumb up liked like good ok helpful correct accepted approved preferred chosen reward"
)
PREFERENCES = {*_PREFERENCES.split(), "rating", "feedback", "upvote"}
_MEDIA_FILE = re.compile(r"\S+\.(png|jpe?g|webp|gif|bmp|wav|mp3|flac|ogg|mp4|avi)|data:(image|audio)/.*", re.IGNORECASE)


@dataclass
class Column:
    name: str
    count: int = 0  # of its values that are not blank
    values: list[Any] = field(default_factory=list)  # the first distinct ones

    def add(self, value: Any) -> bool:
        """Whether it adds to what is known."""
        if len(self.values) > MOST_LABELS or is_blank(value):
            return False
        self.count += 1
        if new := value not in self.values:
            self.values.append(value)
        return new or self.count.bit_count() == 1

    @property
    def words(self) -> set[str]:
        last = re.sub(r"(\.\d+)+$", "", self.name).split(".")[-2:]
        last = last if last[-1] in ("text", "value") and last[0].startswith("answer") else last[-1:]
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", "_".join(last)).lower())
        return {*words, *(word.removesuffix("s") for word in words)}

    @property
    def is_metadata(self) -> bool:
        return bool(self.words & METADATA) and not (
            self.words <= {"source", "src", "comment", "text"} and self.is_prose
        )

    @property
    def is_prose(self) -> bool:
        """By its spaces, or by its letters in a script that has none."""
        texts = [value[:200] for value in self.values if isinstance(value, str)]
        long = [text for text in texts if text.count(" ") >= 4 or len(re.findall("[\u0e00-\ud7ff]", text)) >= 10]
        return 2 * len(long) > len(self.values)

    @property
    def is_labels(self) -> bool:
        simple = all(isinstance(value, str | int) for value in self.values)
        return simple and 2 <= len(self.values) <= min(MOST_LABELS, self.count // 3) and not self.is_prose

    @property
    def is_marks(self) -> bool:
        flags = set(map(as_flag, self.values))
        varies = len(flags) == 2 and not self.is_metadata
        return bool(flags) and None not in flags and (varies or bool(self.words & PREFERENCES))

    @property
    def is_media(self) -> bool:
        value = next(iter(self.values), None)
        value = value[0] if isinstance(value, list) else value
        is_file = isinstance(value, str) and _MEDIA_FILE.fullmatch(value[:500]) and "url" not in self.words
        return bool(MEDIA.search(plain(self.name)) or is_file or (isinstance(value, dict) and "bytes" in value))


def bearing(column: Column, beside_text: bool, used: list[str]) -> str | None:
    """What an unused column probably is to the task, if anything. `used` is the text of a row that has it."""
    words = column.words
    if not column.values:
        return None
    if column.is_media:
        return "a picture or a sound, and only text can be trained on"
    if plain(column.name) in PARTS["chosen"] + PARTS["rejected"]:
        return "one of a pair of answers"
    if column.is_marks and not beside_text:
        return "marks"
    if column.is_metadata:
        return None
    # Many sets have a copy of the question, or the whole row rendered as one text.
    value = column.values[0]
    text = value.strip() if isinstance(value, str) else "\0"
    is_copy = any(text == other or (len(text) > 20 and text in other) for other in used)
    if is_copy or (
        used and len(text) > len(used[-1]) and all(other[:40].partition("\n")[0] in text for other in used[-2:])
    ):
        return None
    if beside_text:
        is_task = words.intersection(ANSWERS) or column.is_labels or column.is_marks or column.is_prose
        return "a label or an answer" if is_task or is_chat(opened(value)) else None
    if words & REASONING and isinstance(value, str | list):
        return "reasoning"
    if words & PASSAGES and isinstance(value, str | list | dict):
        return "part of the question"
    other = words & {*ANSWERS, *QUESTIONS, *NEVER_SHOWN, "system", "generation", "feedback", "test"}
    return (
        "part of the question" if column.is_prose and len(column.values) >= min(2, column.count) and not other else None
    )


def guess_columns(rows: list[dict[str, Any]], known: dict[str, Any]) -> dict[str, Any]:
    """The likeliest `columns` for these rows, around the parts in `known`."""
    found: dict[str, Column] = {}
    for row in rows:
        for name, value in _leaves(row, ""):
            found.setdefault(name, Column(name)).add(value)
    taken = as_json(list(known.values()))
    columns = [c for c in found.values() if c.values and not c.is_media and as_json(c.name) not in taken]
    if chats := [column.name for column in columns if is_chat(opened(column.values[0]))]:
        answers = [name for name in chats if Column(name).words.intersection(ANSWERS)]
        if len(answers) == 1 and len(chats) == 2:
            return {"prompt": next(name for name in chats if name not in answers), "completion": answers[0]} | known
        if known.keys().isdisjoint(["prompt", "completion"]) and not any(
            c.words & {"answer", "response"} for c in columns
        ):
            return {"messages": chats[0]} | known
    telling = [c for c in columns if not c.is_metadata or c.words & QUESTIONS and c.words.isdisjoint({"id", "type"})]
    columns = [
        column for column in (telling if len(telling) > 1 - len(known) else columns) if not column.words & NEVER_SHOWN
    ]
    if not columns or (len(columns) == 1 and not known):
        first = columns[0] if columns else Column("COLUMN", values=[""])
        return known or {"messages" if isinstance(first.values[0], list) else "text": first.name}

    def rank(column: Column) -> tuple:
        word = min((ANSWERS.index(word) for word in column.words.intersection(ANSWERS)), default=len(ANSWERS))
        is_number = all(re.fullmatch(r"-?[\d.]+", str(value)) for value in column.values)
        asks = bool(column.words & QUESTIONS)
        return word, not column.is_labels, asks, is_number, len(column.words), -columns.index(column)

    parts = {}
    if "completion" not in known and "chosen" not in known:
        named = [column for column in columns if column.words.intersection(ANSWERS) and not column.words & QUESTIONS]
        answer = min(named, key=rank) if named else min(columns, key=lambda c: (*rank(c)[1:3], rank(c)[-1]))
        parts["completion"] = answer.name
        columns.remove(answer)
    if thoughts := [column for column in columns if column.words & REASONING][: len(columns) - 1]:
        parts["reasoning"] = thoughts[0].name
    # Another spelling of the answer would give it away.
    asked = [
        c
        for c in columns
        if c.is_prose
        and c.words & {"code", "sql", "abstract"}
        or c.words & QUESTIONS
        or not (c.is_labels or c.words & {*ANSWERS, *REASONING})
    ]
    names = [column.name for column in asked or columns]
    return ({"prompt": names[0] if len(names) == 1 else names} if names else {}) | parts | known


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each value under its nested name. Of several acceptable answers, the first stands for all."""
    words = Column(name).words
    if isinstance(value, dict) and not is_chat(value) and not (words & {"option", "choice", "output", "response"}):
        if not words & {"meta", "metadata"} and "bytes" not in value:
            for key, entry in value.items():
                yield from _leaves(entry, f"{name}.{key}" if name else key) if key.strip() else ()
    elif isinstance(value, list) and value and not is_chat(value) and not words & {"option", "choice"}:
        if words & {"answer", "ideal", "output", "response", "target"}:
            yield from _leaves(value[0], f"{name}.0")
        elif isinstance(value[0], dict):
            for entry in value[:MOST_LABELS]:
                yield from _leaves(entry, name)
        else:
            yield name, value
    else:
        yield name, value
