"""What a column probably is, from its name and values. A guess only ever stops a run or goes into advice."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hf_ext.data.cells import as_flag, as_json, as_mark, is_blank, opened, plain
from hf_ext.data.conversation import MEDIA, is_answered, is_chat
from hf_ext.data.detect import PARTS, RARER

MOST_LABELS = 30
# What an unused column may be to the task, as a message says it.
MARK, PAIRED, ANSWER = "a preference mark", "one of a pair of answers", "a label or an answer"
PASSAGE, THOUGHT, NOT_TEXT = "part of the question", "reasoning", "a picture or a sound, which cannot be trained on"


def _words(*lines: str) -> list[str]:
    return " ".join(lines).split()


# Words in a column's name. The answers are in the order of their likelihood.
LABELS = _words("label sentiment intent class emotion")
ANSWERS = _words("best completion response solution output answer correct target gold ideal reply", *LABELS)
ANSWERS += _words("summary highlights abstract translation translated sql code cop reference category")
QUESTIONS = {*PARTS["prompt"], *RARER["prompt"], "title", "headline"} - {"human", "user", "original"}
OPTIONS = _words("option choice")
PASSAGES = _words("passage body article document paragraph story content context background schema table evidence")
PASSAGES += _words("support knowledge premise input dialogue transcript", *OPTIONS)
REASONING = _words("reasoning rationale cot thinking think thought explanation exp solution scratchpad")
WRONG = _words("incorrect wrong rejected distractor")
PREFERENCES = _words("label desirable kto thumb up liked like good ok helpful correct accepted approved preferred")
PREFERENCES += _words("chosen reward rating feedback upvote vote")
GRADES = _words("topic type kind domain level difficulty score")  # metadata, unless a text has nothing else
METADATA = _words(
    "id idx index uid uuid qid pubid hash fingerprint seed url link source src origin original date time timestamp",
    "year created updated author annotator contributor lang language split subset dataset dump meta metadata file",
    "filename fname path version license format model count len length size num start end offset note comment title",
    "name keyword unnamed",
    *GRADES,
)
_TEXT_OR_METADATA = {"source", "src", "comment", "original"}
_MEDIA_FILE = re.compile(r"\S+\.(png|jpe?g|webp|gif|bmp|wav|mp3|flac|ogg|mp4|avi)|data:(image|audio)/.*", re.IGNORECASE)


@dataclass
class Column:
    name: str
    count: int = 0  # of its values that are not blank
    values: list[Any] = field(default_factory=list)  # the first distinct ones

    def add(self, value: Any) -> bool:
        """Whether the column should be judged again."""
        if len(self.values) > MOST_LABELS or is_blank(value):
            return False
        self.count += 1
        if new := value not in self.values:
            self.values.append(value)
        return new or self.count.bit_count() == 1

    @cached_property
    def words(self) -> set[str]:
        """Those of a nested name's last part, which in "answers.0.text" is the first."""
        last = re.sub(r"(\.\d+|(?<=.)\.(text|value))+$", "", self.name).rpartition(".")[2]
        if re.fullmatch(r"(op|answer_?)?[a-e]|ending_?\d", plain(last)):  # One column for each option.
            return {"option"}
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", last).lower())
        return {*words, *(word.removesuffix("s") for word in words)}

    def says(self, *words: Iterable[str]) -> bool:
        return any(not self.words.isdisjoint(some) for some in words)

    @property
    def is_metadata(self) -> bool:
        is_text = self.says(PASSAGES, ["text", "code", "sentence"]) or self.words <= _TEXT_OR_METADATA
        return self.says(METADATA) and not self.says(LABELS) and not (is_text and self.is_prose)

    @property
    def is_prose(self) -> bool:
        """By its spaces, or by its letters in a script that has none."""
        texts = [value[:200] for value in self.values if isinstance(value, str)]
        long = [text for text in texts if len(text.split()) > 4 or len(re.findall("[\u0e00-\ud7ff]", text)) >= 10]
        return 2 * len(long) > len(self.values)

    @property
    def is_labels(self) -> bool:
        simple = all(isinstance(value, str | int) for value in self.values)
        return simple and 2 <= len(self.values) <= min(MOST_LABELS, self.count // 3) and not self.is_prose

    @property
    def is_marks(self) -> bool:
        flags = set(map(as_mark if self.says(PREFERENCES) else as_flag, self.values))
        if self.says(PREFERENCES) and {as_mark(each) for each in self.values if as_flag(each) is None} >= {True, False}:
            return True  # An odd value among thumbs is reported at its row.
        varies = len(flags) == 2 and (not self.is_metadata or self.says(["score"]))
        return None not in flags and (varies or self.says(PREFERENCES))

    @property
    def is_media(self) -> bool:
        value = self.values[0][0] if isinstance(self.values[0], list) else self.values[0]
        is_file = isinstance(value, str) and _MEDIA_FILE.fullmatch(value[:500]) and "url" not in self.words
        return bool(MEDIA.search(plain(self.name)) or is_file or (isinstance(value, dict) and "bytes" in value))


def bearing(column: Column, beside_text: bool, used: list[str]) -> str | None:
    """What an unused column probably is to the task, if anything. `used` holds the texts of its first row."""
    value = column.values[0]
    if column.is_media:
        return NOT_TEXT
    if plain(column.name) in PARTS["chosen"] + PARTS["rejected"] and not column.is_marks:
        return PAIRED
    if column.is_marks and not beside_text:
        return MARK
    if column.is_metadata:
        return ANSWER if beside_text and column.words <= {*GRADES} and column.is_labels else None
    # Many sets have a copy of the question, or the whole row rendered as one text.
    text = value.strip() if isinstance(value, str) else "\0"
    if any(text == other or (len(text) > 20 and text in other and not beside_text) for other in used):
        return None
    if beside_text:
        is_task = column.says(ANSWERS) or column.is_labels or column.is_marks or column.is_prose
        return ANSWER if is_task or is_chat(opened(value)) else None
    if column.says(REASONING) and isinstance(value, str | list):
        return THOUGHT
    if used and all(other[:40].partition("\n")[0] in text for other in used[-2:]):
        return None
    if column.says(OPTIONS) or (column.says(PASSAGES) and isinstance(value, str | list | dict)):
        return PASSAGE
    is_known = column.says(ANSWERS, QUESTIONS, WRONG, ["system", "generation", "feedback", "test"])
    return PASSAGE if column.is_prose and len(column.values) >= min(2, column.count) and not is_known else None


def guess_columns(rows: list[dict[str, Any]], known: dict[str, Any]) -> dict[str, Any]:
    """The likeliest `columns` for these rows, around the parts in `known`."""
    found: dict[str, Column] = {}
    for name, value in (leaf for row in rows for leaf in _leaves(row, "")):
        found.setdefault(name, Column(name)).add(value)
    taken = as_json(list(known.values()))
    usable = [c for c in found.values() if c.values and not (c.is_media or as_json(c.name) in taken)]
    usable = [c for c in usable if plain(c.name) not in PARTS["system"] + PARTS["tools"]]
    usable = [c for c in usable if not c.says(WRONG) or (len(usable) == 2 and not known)]  # Two make a correction.
    for column in usable if known.keys().isdisjoint(["prompt", "completion"]) else ():
        if is_chat(chat := opened(column.values[0])) and not column.says(ANSWERS):
            if len(usable) == 1 or is_answered(chat):
                return {"messages": column.name} | known
            return guess_columns(rows, known | {"prompt": column.name})

    columns = [c for c in usable if not c.is_metadata or (c.says(QUESTIONS) and not c.says(["id", "type"]))]
    if len(columns) + len(known) < 2:
        is_corpus = columns and (columns[0].is_prose or isinstance(columns[0].values[0], list))
        columns = [c for c in usable if c in columns or not is_corpus or c.is_prose or (c.says(GRADES) and c.is_labels)]
    if not columns or len(columns) + len(known) < 2:
        only = columns[0] if columns else Column("COLUMN", values=[""])
        return known or {"messages" if isinstance(only.values[0], list) else "text": only.name}

    parts = {}
    if known.keys().isdisjoint(["completion", "chosen"]):
        columns.remove(answer := _answer_among(columns))
        parts["completion"] = answer.name
    for mark in [column for column in columns if column.is_marks and column.says(PREFERENCES)][:1]:
        if "completion" in parts and answer.is_prose and len(columns) > 1:
            columns.remove(mark)
            parts["desirable"] = mark.name
    for thought in [column for column in columns if column.says(REASONING) and len(columns) + len(known) > 1][:1]:
        columns.remove(thought)
        parts["reasoning"] = thought.name

    def may_be_shown(column: Column) -> bool:
        """Another spelling of the answer would give it away."""
        if column.says(QUESTIONS, OPTIONS) or (column.is_prose and column.says(["code", "sql", "abstract"])):
            return True
        is_flag = all(isinstance(value, bool) for value in column.values)
        return not (is_flag or column.is_labels or column.says(ANSWERS, REASONING))

    names = [column.name for column in list(filter(may_be_shown, columns)) or columns]
    return ({"prompt": names[0] if len(names) == 1 else names} if names else {}) | parts | known


def _answer_among(columns: list[Column]) -> Column:
    def by_name(column: Column) -> tuple:
        is_number = all(re.fullmatch(r"-?[\d.]+", str(value)) for value in column.values)
        return min(map(ANSWERS.index, column.words.intersection(ANSWERS))), is_number, len(column.words)

    if named := [column for column in columns if column.says(ANSWERS) and not column.says(QUESTIONS)]:
        return min(named, key=by_name)
    # Of two texts, one that is named as material is what the other is written from.
    asking = {*QUESTIONS, *(PASSAGES if sum(column.is_prose for column in columns) > 1 else ())} - {"query"}
    if len(unasked := [column for column in columns if not column.says(asking)]) < len(columns):
        columns = [column for column in unasked if column.is_prose] or unasked or columns
    return ([column for column in columns if column.is_labels] or columns)[-1]


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each value under its nested name. Of several acceptable answers, the first stands for all."""
    column = Column(name)
    first = value[0] if isinstance(value, list) and value else None
    if is_chat(value) or (isinstance(first, dict) and "role" in first) or column.says(OPTIONS, ["meta", "metadata"]):
        yield name, value
    elif isinstance(value, dict) and "bytes" not in value and not column.says(["output", "response"]):
        for key in filter(str.strip, value):
            yield from _leaves(value[key], f"{name}.{key}" if name else key)
    elif isinstance(value, list) and value and column.says(["answer", "ideal", "output", "response", "target"]):
        yield from _leaves(value[0], f"{name}.0")
    elif isinstance(first, dict):
        for entry in value[:MOST_LABELS]:
            yield from _leaves(entry, name)
    else:
        yield name, value
