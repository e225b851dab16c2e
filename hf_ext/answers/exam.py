"""Put questions to a model, and mark its answers."""

import math
import os
import random
import runpy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hf_ext.answers.generate import generate
from hf_ext.answers.scorers import SCORERS, choose_scorer
from hf_ext.data.conversation import final_answer
from hf_ext.data.prepare import PreparedData
from hf_ext.data.questions import Question, require_answers
from hf_ext.system.errors import UserError

Scorer = str | Callable[..., Any]  # one of SCORERS, or a function like TRL's rewards
# Costs, in tokens of a prompt that is read.
TRAINED, WRITTEN = 3, 2
PASS = 16  # of the model, for each token of the longest answer, however few rows it writes
LEAST_BUDGET = 2000  # Reading is quick, so a short run may do more of it than its share.
FEWEST_TOKENS, LONGEST_LABEL = 6, 64
SHOWN = 3
TEXT_PROMPT = 48  # tokens, where all of an example is trained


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
                f"The scorer {scorer_name(self.scorer)} failed ({type(error).__name__}: {error}). It is given "
                "prompts, completions and **columns, and must return a list of numbers."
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


def budget_of(trained_tokens: float) -> int:
    """For one of the two exams, before and after, which together cost about a tenth of the training."""
    return int(TRAINED * trained_tokens / 10 / 2)


def affordable(exam: Exam, budget: int, seed: int) -> Exam:
    """A seeded sample of the questions. Half the budget at most goes on the length of the answers.

    Leaving out the long ones could leave out a class, so where over a tenth need more, a few are shown unscored.
    """
    longest = max(LONGEST_LABEL if exam.scorer == "exact" else FEWEST_TOKENS, budget // 2 // PASS)
    shuffled = random.Random(seed).sample(exam.questions, len(exam.questions))
    questions, scorer = [each for each in shuffled if each.length <= longest], exam.scorer
    if not scorer or len(questions) < 0.9 * len(shuffled):
        shuffled.sort(key=lambda each: len(each.ids))
        shortest = list({each.source: each for each in reversed(shuffled)}.values())  # of each source
        questions, scorer = [*shortest, *(each for each in shuffled if each not in shortest)][:SHOWN], None
    taken: list[Question] = []
    read = limit = 0
    for question in questions:
        read, needed = read + len(question.ids), max(limit, min(longest, room_for(question)))
        # A base model may never stop, so each row counts as writing the most.
        if taken and read + (WRITTEN * (len(taken) + 1) + PASS) * needed > max(budget, LEAST_BUDGET):
            break
        taken.append(question)
        limit = needed
    return replace(exam, questions=taken, limit=limit, scorer=scorer)


def openings(held_out: Mapping[str, Any], tokenizer: Any) -> list[Question]:
    """For rows that ask nothing: their beginnings, for the model to continue."""
    found = []
    for source, dataset in held_out.items():
        for row in dataset.take(min(SHOWN, len(dataset))):
            ids, start = row["input_ids"], next(i for i, label in enumerate(row["labels"]) if label != -100)
            start = start if start > 1 else max(1, min(TEXT_PROMPT, len(ids) // 2))
            rest = ids[start : start + 4 * TEXT_PROMPT]
            found.append(Question(source, ids[:start], tokenizer.decode(rest, skip_special_tokens=True), len(rest)))
    return found
