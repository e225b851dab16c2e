"""The held-out examples that the report shows: answers before and after, the worst mistakes and the highest losses."""

import heapq
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from hf_ext.answers.exam import SHOWN, Exam, Reply
from hf_ext.report.excerpts import spans
from hf_ext.report.verdict import row_losses
from hf_ext.system.console import say
from hf_ext.system.errors import RunError
from hf_ext.system.ranks import together

WORST = 5


def shown_answers(exam: Exam, replies: dict[str, list[Reply]], scores: dict[str, Any]) -> dict[str, Any]:
    """The first few, and the worst. Of mistakes that are as bad, those that the base avoided go first."""

    def listed(rows: Sequence[int]) -> dict[str, Any]:
        questions = [exam.questions[i] for i in rows]
        prompts = [
            {"source": each.source, "prompt": exam.tokenizer.decode(each.ids), "reference": each.reference}
            for each in questions
        ]
        stages = {"base": "before", "trained": "after"}
        return {"prompts": prompts} | {stages[m]: [own[i]._asdict() for i in rows] for m, own in replies.items()}

    after = scores.get("trained", {}).get("marks", [])
    before = scores.get("base", {}).get("marks", after)
    best = max([1, *filter(None, after)])
    wrong = [(mark, -(before[i] or 0), -i) for i, mark in enumerate(after) if mark is not None and mark < best]
    mistakes = listed([-i for *_, i in heapq.nsmallest(WORST, wrong)])  # from the end, since the first are shown anyway
    return listed(range(min(SHOWN, len(exam.questions)))) | {"mistakes": mistakes}


def highest_losses(losses: Mapping[str, Sequence[Any]], held_out: Mapping[str, Any], tokenizer: Any) -> list[Any]:
    """`losses` has trainer.example_losses() of each source."""
    means = ((mean, source, at) for source, found in losses.items() for at, mean in enumerate(row_losses(found)))
    return [
        {"source": source, "loss": mean, "spans": [asdict(span) for span in spans(held_out[source][index], tokenizer)]}
        for mean, source, index in heapq.nlargest(WORST, means)
    ]


@contextmanager
def never_fatal(what: str) -> Iterator[None]:
    """The report is an extra: whatever goes wrong in it, the run goes on."""
    try:
        yield
    except Exception as error:
        say(error if isinstance(error, _NotWritten) else _not_written(what, error))


@contextmanager
def never_fatal_on_any_rank(what: str) -> Iterator[None]:
    with never_fatal(what), together(partial(_not_written, what)):
        yield


class _NotWritten(Exception):
    pass


def _not_written(what: str, error: Exception) -> _NotWritten:
    """Anything but a refusal, or a lack of disk or memory, is a bug and shows its traceback."""
    message = f"Could not write the {what} ({type(error).__name__}: {error}). The model is not affected."
    known = isinstance(error, RunError | OSError | torch.OutOfMemoryError)
    return _NotWritten(message if known else f"{''.join(traceback.format_exception(error))}{message}")
