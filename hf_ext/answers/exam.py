"""Put questions to a model, and mark its answers."""

import math
import os
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from hf_ext.answers.generate import generate
from hf_ext.answers.scorers import SCORERS, choose_scorer
from hf_ext.data.conversation import final_answer
from hf_ext.data.prepare import PreparedData
from hf_ext.data.questions import Question, require_answers
from hf_ext.system.errors import UserError

Scorer = str | Callable[..., Any]  # one of SCORERS, or a function like TRL's rewards


class Reply(NamedTuple):
    text: str
    cut: bool  # by the limit


@dataclass(frozen=True)
class Exam:
    questions: list[Question]
    limit: int  # of an answer, in tokens
    scorer: Scorer | None  # None where the answers are only to be read
    tokenizer: Any
    stops: list[int]

    @classmethod
    def of(cls, data: PreparedData, questions: list[Question], tokenizer: Any, scorer: Scorer | None) -> "Exam":
        """With room for the longest reference, and unless a scorer is given, the one that suits the answers."""
        if not callable(scorer):
            require_answers(questions)
        if questions and not scorer:
            scorer = choose_scorer([final_answer(each.reference) for each in questions], data.summary.labels)
        stops = [stop for stop in (*data.stop_token_ids, tokenizer.eos_token_id) if stop is not None]
        return cls(questions, max(map(room_for, questions), default=1), scorer, tokenizer, stops)

    def ask(self, model: Any, **options: Any) -> list[Reply]:
        """Greedily. `options` are those of `generate`."""
        prompts, pad = [question.ids for question in self.questions], self.tokenizer.pad_token_id
        answers = generate(model, prompts, self.limit, stops=self.stops, pad=pad, tokenizer=self.tokenizer, **options)
        return [self.reply(each.ids, each.cut) for each in answers]

    def reply(self, ids: list[int], cut: bool) -> Reply:
        return Reply(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False), cut)

    @property
    def references(self) -> list[str]:
        return [final_answer(question.reference) for question in self.questions]

    def answers(self, replies: list[Reply]) -> list[str]:
        """Without their reasoning, which the prompt may have opened."""
        openings = [self.tokenizer.decode(each.ids[-12:]).rstrip().endswith("<think>") for each in self.questions]
        return [final_answer("<think>" * opened + reply.text) for opened, reply in zip(openings, replies, strict=True)]

    def marks(self, replies: list[Reply], some: bool = True) -> list[float]:
        """NaN for a row that the user's function passes over. With `some`, it may not pass over all."""
        if not callable(self.scorer):
            return list(map(SCORERS[str(self.scorer)], self.answers(replies), self.references))
        rows = [question.row or {} for question in self.questions]
        names = dict.fromkeys(name for row in rows for name in row)
        columns: dict[str, Any] = {"reference": self.references} | {n: [row.get(n) for row in rows] for n in names}
        prompts = columns.pop("prompt")
        completions = [
            reply.text if isinstance(prompt, str) else [{"role": "assistant", "content": reply.text}]
            for prompt, reply in zip(prompts, replies, strict=True)
        ]
        ids = [self.tokenizer.encode(reply.text, add_special_tokens=False) for reply in replies]
        try:
            given = self.scorer(**columns | {"prompts": prompts, "completions": completions, "completion_ids": ids})
            marks = [math.nan if mark is None else float(mark) for mark in given]
        except Exception as error:  # It is the user's program.
            raise UserError(
                f"The scorer {scorer_name(self.scorer)} failed ({type(error).__name__}: {error}). It must take "
                "prompts, completions and **columns, and return a list of numbers."
            ) from error
        if len(marks) != len(rows) or (some and not any(map(math.isfinite, marks))):
            raise UserError(f"The scorer {scorer_name(self.scorer)} must return a number for each of {len(rows)} rows.")
        return marks


def room_for(question: Question) -> int:
    """A right answer may be somewhat longer than the reference."""
    return question.length * 5 // 4 + 4


def scorer_name(scorer: Scorer) -> str:
    return scorer if isinstance(scorer, str) else f"{getattr(scorer, '__name__', type(scorer).__name__)}()"


def load_scorer(name: str | None) -> Scorer | None:
    """This runs the file of a `file.py:function`, so the user must just have named it."""
    if name is None or name in SCORERS:
        return name
    path, _, function = name.rpartition(":")
    if not os.path.isfile(path):
        raise UserError(f'The scorer "{name}" is not in a file that exists. Name it as file.py:function.')
    try:
        found = runpy.run_path(path).get(function)
    except Exception as error:
        raise UserError(f"The scorer's file {path} failed ({type(error).__name__}: {error}). Mend it.") from error
    if not callable(found):
        raise UserError(f'{path} has no function "{function}". Correct the scorer.')
    return found
