"""The arguments that the drop-in trainers add to upstream's."""

from dataclasses import dataclass, field
from typing import Any

import transformers

from hf_ext.engines import adapt_to_launcher


@dataclass
class PlannerArguments:
    """Mixed in ahead of upstream's arguments. It notes what the user left unset before upstream fills that in."""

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
        self.checkpointing_is_set = (self.activation_checkpointing, self.gradient_checkpointing) != (None, None)
        self.compile_is_set = self.torch_compile is not None
        self.torch_compile = bool(self.torch_compile)
        super().__post_init__()  # type: ignore[misc]


@dataclass
class TrainingArguments(PlannerArguments, transformers.TrainingArguments):
    """transformers' TrainingArguments, and a memory budget."""
