"""A conversation's last answer, with the very tokens that precede it in training."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_ext.data import mix
from hf_ext.data.conversation import final_answer
from hf_ext.data.selection import Selection
from hf_ext.data.shapes import NO_ANSWER
from hf_ext.data.split import ROWS_FOR_EACH_LABEL
from hf_ext.data.templates import input_separator
from hf_ext.system.errors import UserError

MOST_LABELS = 300
LABEL = re.compile(r"[^\n{}]{1,100}")


@dataclass(frozen=True)
class Question:
    source: str
    ids: list[int]
    reference: str  # as the template writes it, with any reasoning, and without the end of the turn
    length: int  # of the reference, in tokens
    row: dict[str, Any] | None = None  # its columns, with `prompt` as TRL would give it


def require_answers(questions: list[Question]) -> None:
    if any(final_answer(each.reference) == NO_ANSWER for each in questions):
        raise UserError(
            'Some rows have no answer for a reward to compare with. Name its column, as in "columns": '
            '{"completion": "COLUMN"}, or set scorer to a function of your own, as file.py:function.'
        )


@dataclass(frozen=True)
class Questions:
    """Of the conversations among `rows` whose last answer is whole, and not marked as bad. Plain text asks nothing."""

    parts: list[Selection]
    rows: list[np.ndarray]  # for each part
    tokenizer: Any

    def __len__(self) -> int:
        return sum(map(len, self._asking()))

    def read(self, most: int | None = None, seed: int = 0, columns: bool = False) -> list[Question]:
        """In source order. The `columns` take another pass over the files."""
        found = []
        for part, rows in zip(self.parts, mix.subset(self._asking(), most, seed), strict=True):
            values = dict(self._columns(part, set(rows.tolist()))) if columns and len(rows) else {}
            for row, example in zip(rows.tolist(), part.dataset_of(rows), strict=True):
                (start, end), ids = part.tokens.rows[["asked", "answered"]][row].item(), example["input_ids"]
                text = self.tokenizer.decode(ids[start:end], clean_up_tokenization_spaces=False)
                for stop in part.tokens.findings.stops:
                    text = text.removesuffix(stop)
                found.append(Question(part.feed.name, ids[:start], text, end - start, values.get(row)))
        return found

    def labels(self) -> list[str] | None:
        """The distinct answers, the commonest first, if they are short and few."""
        keys = [part.tokens.rows["answer_key"][rows] for part, rows in zip(self.parts, self._asking(), strict=True)]
        every = np.concatenate(keys)
        if not 0 < len(np.unique(every)) <= min(MOST_LABELS, len(every) / ROWS_FOR_EACH_LABEL):
            return None
        counts: Counter[str] = Counter()
        for part, rows, own in zip(self.parts, self._asking(), keys, strict=True):
            _, first, sizes = np.unique(own, return_index=True, return_counts=True)
            for question, size in zip(Questions([part], [rows[first]], self.tokenizer).read(), sizes, strict=True):
                counts[final_answer(question.reference)] += size
        return sorted(counts, key=lambda label: (-counts[label], label)) if all(map(LABEL.fullmatch, counts)) else None

    def _asking(self) -> list[np.ndarray]:
        known = [part.tokens.rows[rows] for part, rows in zip(self.parts, self.rows, strict=True)]
        return [rows[(own["asked"] > 0) & own["desirable"]] for own, rows in zip(known, self.rows, strict=True)]

    def _columns(self, part: Selection, wanted: set[int]) -> Iterator[tuple[int, dict[str, Any]]]:
        shape, separator = part.feed.shape, input_separator(self.tokenizer)
        for number, row in zip(range(max(wanted) + 1), part.feed.rows([]), strict=False):
            if number in wanted:
                chat: Any = shape.parse(row.values, separator)
                asked = chat.messages[: chat.answers[-1]]
                as_chat = "messages" in shape.required or isinstance(row.values.get("prompt"), list)
                yield number, row.values | {"prompt": asked if as_chat else asked[-1]["content"]}
