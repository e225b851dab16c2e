"""Drop-in subclasses of TRL's SFTTrainer and SFTConfig."""

from dataclasses import dataclass, fields
from typing import Any

import trl
from torch import Tensor

from hf_ext.step.rows.examples import Example, Unsupported
from hf_ext.trainer import Trainer
from hf_ext.trainer.arguments import PlannerArguments


@dataclass
class SFTConfig(PlannerArguments, trl.SFTConfig):
    """TRL's SFTConfig, and a memory budget."""

    # TRL checkpoints every layer unless told otherwise. Here the planner decides, and that default is kept for the
    # stock step.
    checkpoints_by_default = True


class SFTTrainer(Trainer, trl.SFTTrainer):
    """TRL's SFTTrainer on the fast step, with the memory planner and safe checkpoints."""

    _statistics = ("entropy", "is_top1")

    def __init__(self, model: Any, args: Any = None, *others: Any, **named: Any) -> None:
        if isinstance(args, PlannerArguments) and not isinstance(args, trl.SFTConfig):
            # TRL would make its own SFTConfig of these, which has no max_memory_MB.
            args = SFTConfig(**{each.name: getattr(args, each.name) for each in fields(args) if each.init})
        super().__init__(model, args, *others, **named)

    def _send_telemetry(self) -> None:
        """TRL would report the model and hardware to the Hub."""

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.args.loss_type != "nll":
            raise Unsupported(f"loss_type is {self.args.loss_type}")
        if self.args.activation_offloading:
            raise Unsupported("activation_offloading is on")

    def _router_coefficient(self) -> float:
        return self.router_aux_loss_coef * self.aux_loss_enabled

    def _router_weight(self, batches: int) -> float:
        return self._router_coefficient()

    def _record(self, mode: str, totals: Tensor, examples: list[Example]) -> None:
        labels = max(1, sum(example.labelled for example in examples))
        _, entropy, correct, balance = self.accelerator.reduce(totals.to(self.args.device), "sum")
        # Left on the device until they are logged.
        self._metrics[mode]["entropy"].append(entropy / labels)
        self._metrics[mode]["mean_token_accuracy"].append(correct / labels)
        if self.aux_loss_enabled:
            self._metrics[mode]["aux_loss"].append(balance)
        if mode == "train":
            self._total_train_tokens += sum(len(example.ids) for example in examples)
        self._metrics[mode]["num_tokens"] = [self._total_train_tokens]

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        for metrics in self._metrics.values():
            for name, values in metrics.items():
                metrics[name] = [float(value) for value in values]
        super().log(logs, *args, **kwargs)
