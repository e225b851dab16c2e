"""Say so if a run's update is too small to survive in 16 bits."""

from itertools import islice
from typing import Any

import torch

from hf_ext.system.console import say

SAMPLE_TOKENS = 2000  # Both losses are of the same rows, so few are enough to tell their difference.
LEAST_GAIN = 1e-3


def say_if_16_bits_lose_the_gain(trainer: Any, metrics: dict[str, Any]) -> None:
    """Every rank calls this, once `trainer.losses` are those of the final weights."""
    before, after = metrics.get("initial_eval_loss"), metrics.get("eval_loss")
    if before is None or after is None or not before - after > LEAST_GAIN:
        return
    rows, exact = [], []
    for name, dataset in trainer.held_out.items():
        tokens = 0
        for row, loss in zip(islice(dataset, len(trainer.losses[name])), trainer.losses[name], strict=True):
            rows.append(row)
            exact.append(loss)
            if (tokens := tokens + len(row["input_ids"])) >= SAMPLE_TOKENS / len(trainer.held_out):
                break
    dtype, name = (torch.float16, "fp16") if trainer.args.fp16 else (torch.bfloat16, "bf16")
    rounded = trainer.example_losses(rows, rounded_to=dtype)
    rise = sum(r.loss_sum - e.loss_sum for r, e in zip(rounded, exact, strict=True))
    rise /= max(1, sum(loss.labelled for loss in exact))
    if rise > (before - after) / 2:
        say(
            f"Loaded in {name}, this model loses most of what it gained: its held-out loss went from {before:.3f} to "
            f'{after:.3f}, and would be about {after + rise:.3f}. Load it with dtype="float32", or train for longer '
            "or at a higher learning_rate."
        )
