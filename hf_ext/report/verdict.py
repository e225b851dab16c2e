"""Whether training helped, in plain words. `scores` are what `answers.results` gives."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

ENOUGH_ROWS = 30  # to say that there is no clear change
MOST_LINES = 30  # of a table
MEASURES = {
    "exact": "exact answers",
    "json": "JSON records right",
    "tool_calls": "tool calls right",
    "number": "final numbers right",
    "f1": "word overlap",
    "ranking": "pairs ranked right",
}


def change(before: Sequence[float | None], after: Sequence[float | None]) -> int:
    """1 or -1 if the rows rose or fell by more than chance explains, at 95%. For right or wrong, McNemar's test."""
    steps = [new - old for old, new in zip(before, after, strict=True) if old is not None and new is not None]
    excess = abs(sum(steps)) - max(map(abs, steps), default=0)
    return int(math.copysign(1, sum(steps))) if excess > 1.96 * math.hypot(*steps) else 0


def row_losses(losses: Iterable[Any]) -> list[float]:
    """The mean of each ExampleLoss."""
    return [each.loss_sum / (each.labelled or 1) for each in losses]


def judge(scores: dict[str, Any], losses_before: list[float], losses_after: list[float]) -> dict[str, Any]:
    """By the score, or without one by the rows' losses. Those also decide where the score hides a loss that rose."""
    by_loss, rows, compared = -change(losses_before, losses_after), len(losses_after), "base" in scores
    direction, measure = by_loss, "held-out loss"
    if compared and ((by_score := change(scores["base"]["marks"], scores["trained"]["marks"])) or by_loss >= 0):
        direction, measure, rows = by_score, "score", scores["trained"]["rows"]
    unclear = "no clear change" if rows >= ENOUGH_ROWS else "too few rows to tell"
    word = {1: "better", -1: "worse", 0: unclear}[direction]
    counted = _rows(rows, scores if measure == "score" else {})
    summary = f"{word.capitalize()}, by the {measure} of {counted} before and after training."
    advice = []
    if word.endswith("tell"):
        more = rows < len(losses_after) and scores.get("scorer") != "ranking"
        advice.append("hf-ext eval scores all held-out rows." if more else "Raise eval_size, or set eval_dataset.")
    if by_loss < 0:
        advice.append("The held-out loss rose. Lower learning_rate, and look for wrong rows in the data.")
    trained = scores.get("trained")
    if trained and trained["cut"] * 4 > len(trained["marks"]):
        advice.append(
            f"{trained['cut']:,} of {len(trained['marks']):,} answers never stopped. Train for longer, start from a "
            "chat model, or raise max_length if rows were cut, or grpo's max_completion_length."
        )
    if trained and "majority" in scores and trained["score"] <= scores["majority"]["score"]:
        advice.append("Always giving the commonest label scores as well. Train for longer, or on more of the others.")
    return {"word": word, "summary": summary, "advice": advice}


def overfitting(logged: list[tuple[int, float]], final: float) -> list[str]:
    """Advice, if the held-out loss was clearly lower on the way."""
    step, lowest = min(logged, key=lambda point: point[1], default=(0, final))
    if not step or final < lowest * 1.05 + 0.01:
        return []
    return [f"The held-out loss rose after step {step:,}. Train for less, or set early_stopping_patience."]


def flat_rewards(history: list[dict[str, Any]]) -> list[str]:
    """Advice, if GRPO had next to nothing to learn from."""
    logged = [row for row in history if "frac_reward_zero_std" in row]
    shares = [row["frac_reward_zero_std"] if math.isfinite(row["reward"]) else 1 for row in logged]
    if not shares or sum(shares) < 0.9 * len(shares):
        return []
    return ["Nearly always, a prompt's answers all got the same reward. Tune on answers first, or give partial credit."]


def shown(scores: dict[str, Any], value: float) -> str:
    return f"{value:.1%}" if scores["scorer"] in MEASURES else f"{value:.3f}"


def score_line(scores: dict[str, Any]) -> str:
    trained = scores["trained"]
    low, high = (shown(scores, end) for end in trained["interval"])
    before = f"{shown(scores, scores['base']['score'])} before, " if "base" in scores else ""
    line = f"{MEASURES.get(scores['scorer'], scores['scorer'])}: {before}{shown(scores, trained['score'])} after"
    line += f" ({_rows(trained['rows'], scores)}, 95% interval {low} to {high})"
    if rewards := trained.get("rewards"):
        line += f"; margin {rewards['margins']:.3f}"
    if majority := scores.get("majority"):
        line += f'; always "{majority["label"]}" gets {majority["score"]:.1%}'
    return line


def tables(scores: dict[str, Any]) -> list[list[list[str]]]:
    """Each with its headings first."""
    base, trained, found = scores.get("base"), scores["trained"], []
    for kind, headings in {"labels": ["Label", "Precision"], "parts": ["Part"]}.items():
        lines = [
            [name, f"{own['rows']:,}", f"{base[kind][name]['score']:.1%}" if base else "–"]
            + [f"{own[key]:.1%}" for key in ("score", "precision") if key in own]
            for name, own in list(trained.get(kind, {}).items())[:MOST_LINES]
        ]
        found.append([[headings[0], "Rows", "Before", "After", *headings[1:]], *lines])
    found.append([["Label", "Mistaken for", "Rows"], *([*map(str, line)] for line in trained.get("confusions", []))])
    return [table for table in found if table[1:]]


def _rows(count: int, scores: dict[str, Any]) -> str:
    return f"{count:,} {'pair' if scores.get('scorer') == 'ranking' else 'row'}{'s' * (count != 1)}"
