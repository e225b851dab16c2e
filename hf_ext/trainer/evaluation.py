"""Evaluation on the fast step, wherever the loss is all that is wanted."""

from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from hf_ext.step.fast_step import ExampleLoss, example_losses
from hf_ext.step.rows.examples import Unsupported
from hf_ext.system.console import say
from hf_ext.trainer.fast import FastTraining
from hf_ext.trainer.workload import overrides


class FastEvaluation(FastTraining):
    _evaluation_reason: str | None = None

    def example_losses(self, dataset: Any, rounded_to: torch.dtype | None = None) -> list[ExampleLoss]:
        """The loss of each row of `input_ids` and `labels`, in fp32. Every rank calls this, and gets them all.

        It is that of the weights as they would be saved, or with `rounded_to`, as they would be loaded in that type.
        """
        self._plan_evaluation(dataset)
        training, rows = self.model.training, iter(dataset)
        self.model.eval()
        results = []
        try:
            while chunk := list(islice(rows, 4096)):
                with self._in_fp32(rounded_to):
                    results += example_losses(self._passes(), chunk, self.args.process_index, self.args.world_size)
        finally:
            self.model.train(training)
        return results

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None, **kwargs: Any
    ) -> Any:
        try:
            if not prediction_loss_only:
                raise Unsupported("the metrics or predictions need logits")
            if overrides(self, "prediction_step"):
                raise Unsupported("prediction_step is overridden")
            self._plan_evaluation(self.eval_dataset)
            read = self._read_examples([inputs]) if self._planner else None
        except Unsupported as error:
            if str(error) != self._evaluation_reason and not self.stock_reason:
                say(f"Evaluating on the stock step, because {error}.")
            self._evaluation_reason, read = str(error), None
        generates = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
        with self._in_fp32() if self._steers_a_16_bit_run() and not generates else nullcontext():
            if read is None:
                return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys=ignore_keys, **kwargs)
            return self._batch_loss(*read), None, None

    def _steers_a_16_bit_run(self) -> bool:
        """Best checkpoints, early stopping and plateau schedules all go by `metric_for_best_model`."""
        args = self.args
        steers = args.metric_for_best_model is not None or self.hp_search_backend is not None
        # Layers of other kinds, such as nn.LSTM, may refuse weights that are converted only as they are read.
        known = isinstance(self.bare_model, PreTrainedModel | PeftModel)
        if not (steers and known) or args.bf16_full_eval or args.fp16_full_eval:
            return False
        # An fp32 adapter's output is rounded on a 16-bit base even without autocast.
        types = {parameter.dtype for parameter in self.model.parameters() if parameter.is_floating_point()}
        return self.accelerator.mixed_precision != "no" or len(types) > 1
