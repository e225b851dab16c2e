"""A pair is stored as its chosen example, and the ids that take the place of that one's trained tokens."""

from collections.abc import Mapping
from typing import Any


def answers_of(row: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """An example as `input_ids` and `labels`, and then its rejected answer, if it has one."""
    if not (rejected := row.get("rejected")):
        return [row]
    start = row["labels"].count(-100)
    return [row, {"input_ids": row["input_ids"][:start] + rejected, "labels": [-100] * start + rejected}]
