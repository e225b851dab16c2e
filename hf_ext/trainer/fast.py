"""Fit the fast step into Trainer's loop.

The loop counts its batches to find the end of a step, so their number must not change. All of them are read at
once, and the whole step runs in the call for the last.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import gather_object
from torch import Tensor, nn

from hf_ext.callbacks import NEFTuneCallback
from hf_ext.console import say
from hf_ext.errors import RunError
from hf_ext.model.quantize import keep_4bit_trainable
from hf_ext.step.budget import budget_bytes
from hf_ext.step.examples import IGNORE, Example, Unsupported, unpack
from hf_ext.step.fast_step import train_step
from hf_ext.step.flat_model import FlatModel
from hf_ext.step.loss import LOSS
from hf_ext.step.plan import Plan
from hf_ext.step.planner import Planner, compiling_repays, one_line
from hf_ext.trainer import workload


def gather(value: Any) -> list[Any]:
    """`value` from every rank."""
    return gather_object([value])


class FastTraining(transformers.Trainer):
    #: Why the stock step runs, if it does.
    stock_reason: str | None = None
    #: The fields of an earlier launch's plan, to follow again if it still fits.
    saved_plan: dict[str, Any] | None = None
    #: Real tokens, over all ranks, in this call of `train`.
    tokens_trained = 0
    #: For padded causal-LM batches: on the stock step too, count tokens and give each labelled one the same weight.
    token_weighted = False

    _planner: Planner | None = None
    _examples: list[Example] | None = None
    _parameter_count: int | None = None
    _step_labels = 0

    @property
    def plan(self) -> Plan | None:
        """How the fast step runs, or None on the stock step."""
        return self._planner.flat.plan if self._planner else None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.neftune_noise_alpha is not None:
            # Trainer's own noise is scaled by the width of the batch, which for a flat row means nothing.
            if not any(isinstance(c, NEFTuneCallback) for c in self.callback_handler.callbacks):
                self.add_callback(NEFTuneCallback(self.neftune_noise_alpha))
            self.neftune_noise_alpha: float | None = None
        capped = self.args.device.type == "cuda" and getattr(self.args, "max_memory_MB", None)
        if capped:
            # Under a cap the allocator gives back its cache before it grows.
            before = torch.cuda.get_per_process_memory_fraction(self.args.device)
            share = capped * 2**20 / torch.cuda.get_device_properties(self.args.device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(before, share), self.args.device)
        try:
            return super().train(*args, **kwargs)
        finally:
            if capped:
                torch.cuda.set_per_process_memory_fraction(before, self.args.device)

    def _prepare_for_training(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        model, loader = super()._prepare_for_training(max_steps, *args, **kwargs)
        self.tokens_trained, self._parameter_count = 0, None
        self._plan_step(self.train_dataset, max_steps)
        if self._planner and isinstance(loader, DataLoaderShard):
            loader.device = None  # batches are cut on the host, and reading them back would wait for the GPU
        return model, loader

    def _check_settings(self) -> None:
        workload.check_settings(self)

    def _plan_step(self, dataset: Any, steps: int) -> None:
        """Plan for `steps` of training on `dataset`, or with none, for evaluating it."""
        self._planner = None
        keep_4bit_trainable(self.model)
        try:
            self._check_settings()
            flat = FlatModel(self.model, self.args.device, workload.autocast_dtype(self))
            lengths = workload.example_lengths(dataset)
            guess = getattr(self.args, "max_length", None) or min(2048, flat.parts.config.max_position_embeddings)
            work = workload.describe_work(self, flat, guess if lengths is None else int(lengths.max()))
            tokens = steps * work.examples * (guess / 4 if lengths is None else lengths.mean())
            compile = self.args.torch_compile
            if not compile and not getattr(self.args, "compile_is_set", False):
                compile = compiling_repays(tokens, self.model.num_parameters(), steps, work.gpu)
            state = [t for s in getattr(self.optimizer, "state", {}).values() for t in s.values() if torch.is_tensor(t)]
            held = sum(t.nbytes for t in state if t.device.type == self.args.device.type) // work.weight_shards
            planner = Planner(flat, work, budget_bytes(flat.device, getattr(self.args, "max_memory_MB", None)), gather)
            saved = Plan(**self.saved_plan) if self.saved_plan else None
            planner.settle(bool(compile and steps), saved, held, strict=bool(steps) and lengths is not None)
            self._planner, self.stock_reason = planner, None
        except RunError:
            raise
        except Exception as error:  # whatever stopped the fast step, the stock one may run
            self._use_stock_step(one_line(error))

    def _use_stock_step(self, reason: str) -> None:
        if reason != self.stock_reason:
            say(f"Using the stock step, because {reason}.")
        self._planner, self.stock_reason = None, reason
        wanted = getattr(self.args, "checkpoints_by_default", self.token_weighted)
        unset = not getattr(self.args, "checkpointing_is_set", True)
        if wanted and unset and getattr(self.model, "supports_gradient_checkpointing", False):
            self.model.activation_checkpointing_enable()

    def _read_examples(self, batches: list[Any]) -> list[Example] | None:
        """The examples of all ranks' batches, or None after turning to the stock step."""
        try:
            mine: list[Example] | str = [example for batch in batches for example in unpack(batch)]
        except Unsupported as error:
            mine = str(error)
        shares = gather(mine)
        if reasons := [share for share in shares if isinstance(share, str)]:
            self._use_stock_step(reasons[0])
            return None
        return [example for share in shares for example in share]

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        batches = list(islice(epoch_iterator, num_batches))
        self._examples = self._read_examples(batches) if self._planner else None
        if self._examples is not None:
            self.tokens_trained += sum(len(example.ids) for example in self._examples)
            return batches, None
        if self.token_weighted:
            counts = gather([(int(batch["attention_mask"].sum()), _labels(batch)) for batch in batches])
            tokens, labels = np.sum(counts, (0, 1)).tolist()
            self.tokens_trained += tokens
            self._step_labels = 0 if self.model_accepts_loss_kwargs else labels
        return super().get_batch_samples(iter(batches), num_batches, device)

    def compute_loss(self, model: nn.Module, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        result = super().compute_loss(model, inputs, return_outputs=return_outputs, **kwargs)
        if return_outputs or not self._step_labels:
            return result
        # This model gives its batch's mean, which Trainer then divides by the number of batches.
        weight = _labels(inputs) * self.current_gradient_accumulation_steps * self.args.world_size / self._step_labels
        return result * weight if weight else result.nan_to_num() * 0

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if self._examples is None or self._planner is None:
            return super().training_step(model, inputs, num_items_in_batch)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        # Setting the mode visits every module, which takes as long as a small step on a GPU.
        if not (model.training and self.model.training) or self.state.global_step == self._initial_global_step:
            model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        totals = self._run_step(self._planner, getattr(model, "_orig_mod", model), self._examples)
        self._record("train", totals, self._examples)
        return totals[LOSS] * (self.args.world_size / max(1, sum(example.labelled for example in self._examples)))

    def _run_step(self, planner: Planner, model: nn.Module, examples: list[Example]) -> Tensor:
        while True:
            try:
                return train_step(planner.flat, model, self.accelerator, examples)
            except Exception as error:
                full = isinstance(error, torch.OutOfMemoryError)
                # Other ranks, or DeepSpeed's buffers, may already hold part of this step.
                alone = self.args.world_size == 1 and not self.is_deepspeed_enabled
                if not alone or not (full or planner.flat.plan.compile):
                    raise
                reason = one_line(error)
            # Outside the handler, where the traceback no longer holds the failed pass's tensors.
            model.zero_grad()
            if full:
                planner.shrink(max(len(example.ids) for example in examples))
                say(f"Out of memory, so this step is repeated with {planner.flat.plan.describe()}.")
            else:
                planner.flat.follow(replace(planner.flat.plan, compile=False))
                say(f"Compiling is off, because {reason}.")

    def _record(self, mode: str, totals: Tensor, examples: list[Example]) -> None:
        """For subclasses that log more: this rank's sums of the loss's statistics, and all ranks' examples."""

    def floating_point_ops(self, inputs: Any) -> int:
        if self._examples is None:
            return super().floating_point_ops(inputs)
        # Upstream counts the parameters again for every batch.
        self._parameter_count = self._parameter_count or self.model.num_parameters(exclude_embeddings=True)
        return 6 * inputs["input_ids"].numel() * self._parameter_count


def _labels(batch: Any) -> int:
    return int((batch["labels"][..., 1:] != IGNORE).sum())
