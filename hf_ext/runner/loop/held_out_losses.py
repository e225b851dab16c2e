"""The loss of the held-out rows: of all sources together, and of each."""

from itertools import islice
from typing import Any

import torch

from hf_ext.answers.exam import Scorer
from hf_ext.data.prepare import PreparedData
from hf_ext.runner.loop.full_memory import FullMemory
from hf_ext.runner.loop.scoring import Scoring
from hf_ext.step.fast_step import mean_loss
from hf_ext.system.console import say
from hf_ext.trainer import Trainer

SAMPLE_TOKENS = 2000  # A rounded and an exact loss are of the same rows, so few are enough to tell their difference.
LEAST_GAIN = 1e-3


class HeldOutLosses(FullMemory):
    losses: dict[str, list[Any]] = {}  # each held-out example's, by source, as of `losses_step`
    losses_step = -1
    ranking: dict[str, Any] = {}  # the scores of DPO's and KTO's held-out pairs, likewise

    def __init__(self, *, data: PreparedData, scorer: Scorer | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scoring = Scoring(self, data, scorer)
        self.add_callback(self.scoring)

    def measure_held_out(self) -> None:
        raise NotImplementedError

    def held_out_metrics(self) -> dict[str, float]:
        """The mean over trained tokens: of all sources together, and of each if there are several."""
        groups = {"eval_loss": [loss for losses in self.losses.values() for loss in losses]}
        if len(self.losses) > 1:
            groups |= {f"eval_{name}_loss": losses for name, losses in self.losses.items()}
        return {key: mean_loss(losses) for key, losses in groups.items() if losses}

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        self.measure_held_out()
        self.losses_step = self.state.global_step
        metrics = self.held_out_metrics()
        if self.recipe.steered_by_score or self.recipe.objective.samples:
            metrics["eval_score"] = self.scoring.score()
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def say_if_16_bits_lose_the_gain(self, metrics: dict[str, Any]) -> None:
        """Every rank calls this, once `losses` are those of the final weights."""


class TokenLosses(HeldOutLosses, Trainer):
    """Those of supervised tuning."""

    def measure_held_out(self) -> None:
        with self._outliving_full_memory():
            self.losses = {name: self.example_losses(dataset) for name, dataset in (self.eval_dataset or {}).items()}

    def say_if_16_bits_lose_the_gain(self, metrics: dict[str, Any]) -> None:
        before, after = metrics.get("initial_eval_loss"), metrics.get("eval_loss")
        if before is None or after is None or not before - after > LEAST_GAIN:
            return
        rows, exact = [], []
        for name, dataset in self.eval_dataset.items():
            tokens = 0
            for row, loss in zip(islice(dataset, len(self.losses[name])), self.losses[name], strict=True):
                rows.append(row)
                exact.append(loss)
                if (tokens := tokens + len(row["input_ids"])) >= SAMPLE_TOKENS / len(self.eval_dataset):
                    break
        dtype, name = (torch.float16, "fp16") if self.args.fp16 else (torch.bfloat16, "bf16")
        rounded = self.example_losses(rows, rounded_to=dtype)
        rise = sum(r.loss_sum - e.loss_sum for r, e in zip(rounded, exact, strict=True))
        rise /= max(1, sum(loss.labelled for loss in exact))
        if rise > (before - after) / 2:
            say(
                f"Loaded in {name}, this model loses most of what it gained: its held-out loss went from "
                f"{before:.3f} to {after:.3f}, and would be about {after + rise:.3f}. "
                'Load it with dtype="float32", or train for longer or at a higher learning_rate.'
            )
