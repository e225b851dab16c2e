"""The questions that a run can afford to ask: a seeded sample that costs about a tenth of its training."""

import random
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hf_ext.answers.exam import Exam, room_for
from hf_ext.data.questions import Question

# Costs, in tokens of a prompt that is read.
TRAINED, WRITTEN = 3, 2
PASS = 16  # of the model, for each token of the longest answer, however few rows it writes
LEAST_BUDGET = 2000  # Reading is quick, so a short run may do more of it than its share.
FEWEST_TOKENS, LONGEST_LABEL = 6, 64
SHOWN = 3
TEXT_PROMPT = 48  # tokens, where all of an example is trained


def budget_of(trained_tokens: float) -> int:
    """For one of the two exams, before and after."""
    return int(TRAINED * trained_tokens / 10 / 2)


def affordable(exam: Exam, budget: int, seed: int) -> Exam:
    """Half the budget at most goes on the length of the answers.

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
