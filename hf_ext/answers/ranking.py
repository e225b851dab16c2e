"""How a model ranks good answers above bad ones. An answer's reward is beta times its rise in log-probability."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from hf_ext.answers.results import summary_of
from hf_ext.step.fast_step import ExampleLoss

Figures = dict[str, float]  # of one row, from a trainer's `example_figures`


def as_losses(figures: list[Figures]) -> list[ExampleLoss]:
    """Each row counts as one token, so that all have the same weight."""
    return [ExampleLoss(row["loss"], 1, 0) for row in figures]


def ranking_scores(rows: Iterable[Any], figures: list[Figures]) -> dict[str, Any]:
    """In the form of `results`. A tie counts half, and at the start every pair is one."""
    if not (pairs := _pairs(rows, figures)):
        return {}
    marks = [(good > bad) + (good == bad) / 2 for good, bad in pairs]
    good, bad = map(fmean, zip(*pairs, strict=True))
    trained = summary_of(marks) | {"rewards": {"chosen": good, "rejected": bad, "margins": good - bad}}
    return {"scorer": "ranking", "base": summary_of([0.5] * len(marks)), "trained": trained}


def _pairs(rows: Iterable[Any], figures: list[Figures]) -> list[tuple[float, float]]:
    """Each good answer's reward with a bad one's, to the same prompt if there is one.

    No answer is used twice, which would make the interval too narrow.
    """
    prompts: dict[Any, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for row, own in zip(rows, figures, strict=True):
        for rewards, name in zip(prompts[tuple(row["prompt_ids"])], ("chosen", "rejected"), strict=True):
            rewards += [own[f"rewards/{name}"]] if f"rewards/{name}" in own else []
    left = [[reward for both in prompts.values() for reward in both[side][len(both[not side]) :]] for side in (0, 1)]
    return [pair for good, bad in [*prompts.values(), left] for pair in zip(good, bad, strict=False)]
