"""What `hf-ext check` finds. `--json` prints exactly these fields."""

from dataclasses import dataclass
from typing import Any

from hf_ext.data.summary import DataSummary
from hf_ext.report.excerpts import Span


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
    token_budget: int  # on the stock step, the tokens of the largest padded batch
    checkpointed_layers: int
    engine: str
    stock_reason: str | None  # None for the fast step
    host_MB: int  # offloaded, by each process
    host_budget_MB: int | None  # None where nothing is offloaded, and for another machine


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
