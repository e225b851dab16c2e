"""An exam's marks in figures: the score, how sure it is, and where the mistakes lie."""

import math
from collections import Counter, defaultdict
from statistics import fmean, variance
from typing import Any

from hf_ext.answers.exam import Exam, Reply, scorer_name
from hf_ext.answers.scorers import calls_in, exact, json_in, spelled

Z = 1.96  # for 95%
CONFUSIONS = 8
OTHER = "(no known label)"


def results(exam: Exam, labels: list[str] | None, replies: dict[str, list[Reply]]) -> dict[str, Any]:
    """For JSON. `replies` are those of "trained", and of "base" if it was asked."""
    found: dict[str, Any] = {"scorer": scorer_name(exam.scorer or "")}
    labels = labels if exam.scorer == "exact" else None
    if labels:
        found["majority"] = {"label": labels[0], "score": fmean(exact(labels[0], each) for each in exam.references)}
    for model, own in replies.items():
        marks, pairs = exam.marks(own), list(zip(exam.answers(own), exam.references, strict=True))
        found[model] = summary_of(marks, sum(reply.cut for reply in own))
        found[model] |= _by_label(pairs, labels) if labels else _by_part(pairs, exam.scorer)
    return found


def summary_of(marks: list[float], cut: int = 0) -> dict[str, Any]:
    given = list(filter(math.isfinite, marks))
    known = [mark if math.isfinite(mark) else None for mark in marks]
    return {"score": fmean(given), "interval": interval(given), "rows": len(given), "cut": cut, "marks": known}


def interval(marks: list[float]) -> tuple[float, float]:
    """Wilson's for right or wrong, which holds near 0 and 1 too. Otherwise the normal one."""
    mean, count = fmean(marks), len(marks)
    if set(marks) <= {0, 1}:
        middle, reach = count * mean + Z**2 / 2, Z * math.sqrt(count * mean * (1 - mean) + Z**2 / 4)
        return max(0, (middle - reach) / (count + Z**2)), min(1, (middle + reach) / (count + Z**2))
    reach = Z * math.sqrt(variance(marks) / count) if count > 1 else 0
    return max(min(marks), mean - reach), min(max(marks), mean + reach)


def _by_label(pairs: list[tuple[str, str]], labels: list[str]) -> dict[str, Any]:
    wanted, given = Counter(reference for _, reference in pairs), Counter(answer for answer, _ in pairs)
    right = Counter(answer for answer, reference in pairs if answer == reference)
    wrong = Counter((true, answer if answer in labels else OTHER) for answer, true in pairs if answer != true)
    return {
        "labels": {
            label: {"rows": rows, "score": right[label] / rows, "precision": right[label] / (given[label] or 1)}
            for label, rows in wanted.most_common()
        },
        "confusions": [[*pair, count] for pair, count in wrong.most_common(CONFUSIONS)],
    }


def _by_part(pairs: list[tuple[str, str]], scorer: Any) -> dict[str, Any]:
    hits = defaultdict(list)
    for answer, reference in pairs:
        if scorer == "json":
            given, wanted = json_in(answer), json_in(reference)
            hits["(valid JSON)"].append(given is not None)
            fields = given if isinstance(given, dict) else {}
            for name, value in wanted.items() if isinstance(wanted, dict) else ():
                hits[name].append(name in fields and spelled(fields[name]) == spelled(value))
        elif scorer == "tool_calls":
            made, due = calls_in(answer), calls_in(reference)
            hits["names" if due else "no call"].append(
                sorted(str(c[0]) for c in made) == sorted(str(c[0]) for c in due)
            )
            if due:
                hits["names and arguments"].append(sorted(map(spelled, made)) == sorted(map(spelled, due)))
    return {"parts": {name: {"rows": len(own), "score": fmean(own)} for name, own in hits.items()}} if hits else {}
