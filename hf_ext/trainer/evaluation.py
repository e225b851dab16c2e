"""Evaluation on the fast step, wherever the loss is all that is wanted."""

from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from hf_ext.console import say
from hf_ext.step.examples import Example
from hf_ext.step.fast_step import ExampleLoss, score, score_unflattened
from hf_ext.step.loss import CORRECT, LOSS
from hf_ext.trainer.fast import FastTraining, gather
from hf_ext.trainer.workload import overrides


class FastEvaluation(FastTraining):
    _told_of_logits = False

    def example_losses(self, dataset: Any) -> list[ExampleLoss]:
        """The loss of each row of `input_ids` and `labels`. Every rank calls this, and gets them all."""
        self._plan_evaluation(dataset)
        training, rows = self.model.training, iter(dataset)
        self.model.eval()
        results = []
        try:
            while chunk := list(islice(rows, 4096)):
                examples = [Example(np.asarray(row["input_ids"]), np.asarray(row["labels"])) for row in chunk]
                for example, sums in zip(examples, self._score(examples), strict=True):
                    results.append(ExampleLoss(float(sums[LOSS]), example.labelled, int(sums[CORRECT])))
        finally:
            self.model.train(training)
        return results

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None, **kwargs: Any
    ) -> Any:
        self._plan_evaluation(self.eval_dataset)
        if self._planner and not prediction_loss_only and not self._told_of_logits:
            self._told_of_logits = True
            say("Evaluating on the stock step, because the metrics or predictions need logits.")
        fast = self._planner and prediction_loss_only and not overrides(self, "prediction_step")
        if not fast or (examples := self._read_examples([inputs])) is None:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys=ignore_keys, **kwargs)
        totals = torch.from_numpy(self._score(examples).sum(0)).float()
        self._record("eval", totals / self.args.world_size, examples)
        return (totals[LOSS] / sum(example.labelled for example in examples)).to(self.args.device), None, None

    def _plan_evaluation(self, dataset: Any) -> None:
        planned = self._planner.flat.model is self.model if self._planner else self.stock_reason
        if not planned:
            self._plan_step(dataset, steps=0)

    def _score(self, examples: list[Example]) -> np.ndarray:
        """[examples, 3]: the sums of the loss's statistics."""
        if self._planner:
            mine = score(self._planner.flat, self.accelerator, examples)
        else:
            mine = score_unflattened(self.model, self.accelerator, examples)
        sums = np.zeros((len(examples), 3))
        for share in gather(mine):
            sums[list(share)] = np.reshape(list(share.values()), (-1, 3))
        return sums
