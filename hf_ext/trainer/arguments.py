"""The arguments that the drop-in trainers add to upstream's."""

from dataclasses import dataclass, field

import transformers


@dataclass
class TrainingArguments(transformers.TrainingArguments):
    max_memory_MB: int | None = field(
        default=None, metadata={"help": "The memory budget for each device. Default: what is free."}
    )
