"""The arguments that the drop-in trainers add to upstream's."""

from dataclasses import dataclass, field
from typing import Any

import transformers

from hf_ext.engines.devices import adapt_to_launcher
from hf_ext.system.kernel_caches import bound_kernel_caches

# Upstream reads this as False. Unlike None it is not filled in, so a copy of the arguments still has it.
UNSET = 0


def is_chosen(flag: Any) -> bool:
    return isinstance(flag, bool)


@dataclass
class PlannerArguments:
    """Mixed in ahead of upstream's arguments. What the user leaves unset stays open to the planner."""

    max_memory_MB: int | None = field(
        default=None, metadata={"help": "The memory budget for each device. Default: what is free."}
    )
    torch_compile: bool | None = field(
        default=None,
        metadata={
            "help": "Compile the layers. Default: where the run is long enough to repay it.",
            "nargs": "?",
            "const": True,
        },
    )

    def __post_init__(self: Any) -> None:
        adapt_to_launcher(self)
        if self.max_memory_MB:
            bound_kernel_caches()
        chose_checkpointing = is_chosen(self.activation_checkpointing) or is_chosen(self.gradient_checkpointing)
        super().__post_init__()  # type: ignore[misc]
        if not chose_checkpointing and not (self.activation_checkpointing and self.activation_checkpointing_kwargs):
            self.activation_checkpointing = self.gradient_checkpointing = UNSET
        if self.torch_compile is None:
            self.torch_compile = UNSET


@dataclass
class TrainingArguments(PlannerArguments, transformers.TrainingArguments):
    """transformers' TrainingArguments, and a memory budget."""


@dataclass
class Seq2SeqTrainingArguments(PlannerArguments, transformers.Seq2SeqTrainingArguments):
    """transformers' Seq2SeqTrainingArguments, and a memory budget."""
