"""What `hf-ext check` finds. `--json` prints exactly these fields."""

from dataclasses import dataclass
from typing import Any

from hf_ext.data import DataSummary
from hf_ext.outputs.report.excerpts import Span


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int
    examples_per_step: int
    epochs: float | None  # None for a stream
    kind: str
    learning_rate: float
    warmup_steps: int
    curve: list[tuple[int, float]]  # (step, the learning rate applied in it), evenly spaced


@dataclass(frozen=True, kw_only=True)
class Memory:
    """On each device."""

    device: str
    devices: int
    precision: str
    parts_MB: dict[str, int]
    estimated_MB: int
    budget_MB: int
    fits: bool
    token_budget: int
    checkpointed_layers: int


@dataclass(frozen=True, kw_only=True)
class Findings:
    name: str
    settings: dict[str, Any]  # those that differ from the defaults
    data: DataSummary
    trained_share: float
    shared_prefix_share: float
    examples: list[list[Span]]
    schedule: Schedule
    parameters: int
    trainable_parameters: int
    memory: Memory
