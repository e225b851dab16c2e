"""Fit the fast step into Trainer's loop.

The loop counts its batches to find the end of a step, so their number must not change. All of them are read at
once, and the whole step runs in the call for the last.
"""

import gc
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderShard
from torch import Tensor, nn

from hf_ext.callbacks import NEFTuneCallback
from hf_ext.model.quantize import keep_4bit_trainable
from hf_ext.step.fast_step import average_gradients, train_step
from hf_ext.step.flat_model import FlatModel
from hf_ext.step.head import Request
from hf_ext.step.memory.budget import budget_bytes
from hf_ext.step.planner import Planner, compiling_repays
from hf_ext.step.rows.examples import IGNORE, Example, Unsupported, unpack
from hf_ext.step.rows.plan import Plan
from hf_ext.step.setbacks import CompilerFailed, OutOfMemory, setback
from hf_ext.system.console import say
from hf_ext.system.heap import keeping_freed_memory, return_freed_memory
from hf_ext.system.ranks import gather, together
from hf_ext.trainer import workload
from hf_ext.trainer.compatibility import require_known_upstream
from hf_ext.trainer.sharding import Sharding


class FastTraining(Sharding):
    #: Why the stock step runs, if it does.
    stock_reason: str | None = None
    #: The fields of an earlier launch's plan, to follow again if it still fits.
    saved_plan: dict[str, Any] | None = None
    #: Real tokens, over all ranks, in this call of `train`.
    tokens_trained = 0
    #: For padded causal-LM batches: on the stock step too, count tokens and give each labelled one the same weight.
    token_weighted = False
    #: The longest example, for the planner, where the data set cannot be measured. Unset: SFTConfig's, or 2,048.
    max_example_tokens: int | None = None

    neftune_noise_alpha: float | None
    _request = Request(summed=True)
    _planner: Planner | None = None
    _examples: list[Example] | None = None
    _parameter_count: int | None = None
    _step_labels = 0

    def __init__(self, model: Any = None, *args: Any, **kwargs: Any) -> None:
        require_known_upstream(type(self))
        if isinstance(model, nn.Module):
            keep_4bit_trainable(model)  # TRL may read the weights to start an adapter
        super().__init__(model, *args, **kwargs)
        keep_4bit_trainable(self.model)

    @property
    def plan(self) -> Plan | None:
        """How the fast step runs, or None on the stock step."""
        return self._planner.flat.plan if self._planner else None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.neftune_noise_alpha is not None:
            # Trainer's own noise is scaled by the width of the batch, which for a flat row means nothing.
            if not any(isinstance(c, NEFTuneCallback) for c in self.callback_handler.callbacks):
                self.add_callback(NEFTuneCallback(self.neftune_noise_alpha))
            self.neftune_noise_alpha = None
        device = self.args.device
        with ExitStack() as self._while_training:
            self._while_training.callback(return_freed_memory)
            self._while_training.callback(self._release_weights)  # a merge or generation may need the room
            if device.type == "cuda" and (cap := getattr(self.args, "max_memory_MB", None)):
                # Under a cap the allocator gives back its cache before it grows.
                before = torch.cuda.get_per_process_memory_fraction(device)
                share = cap * 2**20 / torch.cuda.get_device_properties(device).total_memory
                torch.cuda.set_per_process_memory_fraction(min(before, share), device)
                self._while_training.callback(torch.cuda.set_per_process_memory_fraction, before, device)
            return super().train(*args, **kwargs)

    def _prepare_for_training(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        model, loader = super()._prepare_for_training(max_steps, *args, **kwargs)
        self.tokens_trained, self._parameter_count = 0, None
        self._plan_step(self.train_dataset, max_steps)
        if self.plan and self.args.device.type == "cpu" and 2 * self.plan.estimated_MB < self.plan.budget_MB:
            self._while_training.enter_context(keeping_freed_memory())
        if self._planner and isinstance(loader, DataLoaderShard):
            loader.device = None  # batches are cut on the host, and reading them back would wait for the GPU
        return model, loader

    def _release_weights(self) -> None:
        if self._planner:
            self._planner.flat.release()

    def _check_settings(self) -> None:
        workload.check_settings(self)

    def _plan_step(self, dataset: Any, steps: int) -> None:
        """Plan for `steps` of training on `dataset`, or with none, for evaluating it."""
        self._release_weights()
        self._planner = None
        try:
            with together(setback, self.args.world_size):
                planner = self._settled_planner(dataset, steps)
            self._planner, self.stock_reason = planner, None
        except Unsupported as error:
            self._use_stock_step(str(error))

    def _settled_planner(self, dataset: Any, steps: int) -> Planner:
        model, ranks = self.bare_model, self.args.world_size
        keep_4bit_trainable(model)
        self._check_settings()
        flat = FlatModel(model, self.args.device, workload.autocast_dtype(self))
        if obstacle := flat.hooks().obstacle:
            raise Unsupported(obstacle)
        # Ranks may hold different data, and must still come to one plan.
        longest, mean, known = zip(*gather(workload.example_sizes(self, model, dataset), ranks), strict=True)
        work = workload.describe_work(self, model, max(1, *longest))
        compile = workload.chosen(self.args, "torch_compile")
        if compile is None:
            compile = compiling_repays(steps * work.examples * max(mean), model.num_parameters(), steps, work.gpu)
        budget = budget_bytes(flat.device, getattr(self.args, "max_memory_MB", None))
        planner = Planner(flat, work, budget, self._request)
        saved = Plan(**self.saved_plan) if self.saved_plan and steps else None
        held = workload.state_held(self, planner.footprint)
        planner.settle(steps > 0, compile and steps > 0, saved, held, strict=all(known))
        return planner

    def _use_stock_step(self, reason: str) -> None:
        if changed := reason != self.stock_reason:
            say(f"Using the stock step, because {reason}.")
        self._release_weights()
        self._planner, self.stock_reason = None, reason
        wanted = getattr(self.args, "checkpoints_by_default", self.token_weighted)
        unset = workload.chosen(self.args, "activation_checkpointing") is None
        if wanted and unset and getattr(self.model, "supports_gradient_checkpointing", False):
            self.model.activation_checkpointing_enable()
        if changed and self.is_in_train and (warning := workload.stock_step_warning(self)):
            say(warning)

    def _read_examples(self, flat: FlatModel, batches: list[Any]) -> list[Example]:
        """The examples of all ranks' batches. If one rank raises Unsupported, all do."""
        try:
            mine: list[Example] | str = [example for batch in batches for example in unpack(batch)]
        except Unsupported as error:
            mine = str(error)
        shares: list[Any] = gather(mine, self.args.world_size)
        if reasons := [share for share in shares if isinstance(share, str)]:
            raise Unsupported(reasons[0])
        examples = [example for share in shares for example in share]
        flat.parts.check_length(max((len(example.ids) for example in examples), default=0))
        return examples

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        batches, self._examples = list(islice(epoch_iterator, num_batches)), None
        if self._planner:
            try:
                self._examples = self._read_examples(self._planner.flat, batches)
            except Unsupported as error:
                self._use_stock_step(str(error))
        if self._examples is None:
            return self._count_for_stock_step(batches, device)
        self._batches = batches
        self.tokens_trained += sum(len(example.ids) for example in self._examples)
        return batches, None

    def _count_for_stock_step(self, batches: list[Any], device: torch.device) -> Any:
        if self.token_weighted:
            counts = [(int(batch["attention_mask"].sum()), _labels(batch)) for batch in batches]
            tokens, labels = np.sum(gather(counts, self.args.world_size), (0, 1)).tolist()
            self.tokens_trained += tokens
            self._step_labels = 0 if self.model_accepts_loss_kwargs else labels
        return super().get_batch_samples(iter(batches), len(batches), device)

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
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
        # A callback may have changed the adapters, or added a hook.
        if any(gather(self._planner.flat.is_stale(), self.args.world_size)):
            self._plan_step(self.train_dataset, self.state.max_steps)
        # Setting the mode visits every module, which takes as long as a small step on a GPU.
        if not (model.training and self.model.training) or self.state.global_step == self._initial_global_step:
            model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        examples = self._examples
        if (totals := self._run_step(getattr(model, "_orig_mod", model), examples)) is None:
            return self._repeat_on_stock_step(model, examples)
        self._record("train", totals, examples)
        return totals[0] * (-self.args.world_size / max(1, sum(example.labelled for example in examples)))

    def _run_step(self, model: nn.Module, examples: list[Example]) -> Tensor | None:
        """The sums of the log-probabilities and of each statistic, or None if the stock step must take over."""
        # DDP's static graph must reduce in every pass. An engine's buffers, and the other ranks, hold part of a step.
        ddp = model if isinstance(model, nn.parallel.DistributedDataParallel) and not model.static_graph else None
        repeatable = ddp or not (self.args.world_size > 1 or self.is_deepspeed_enabled)
        while planner := self._planner:
            if planner.watermark:
                planner.watermark.check()
            step = (planner.flat, ddp.module if ddp else model, self.accelerator, examples, self._request)
            if not repeatable:
                return train_step(*step)
            try:
                with together(setback, self.args.world_size):
                    totals = train_step(*step)
            except Unsupported as error:
                kind, reason = type(error), str(error)
            else:
                if ddp:
                    average_gradients(ddp)
                return totals
            model.zero_grad()
            gc.collect()  # The errors' tracebacks hold the failed pass's tensors.
            if kind is OutOfMemory:
                planner.shrink(max(len(example.ids) for example in examples))
                say(f"Out of memory, so this step is repeated with {planner.flat.plan.describe()}.")
            elif kind is CompilerFailed and planner.flat.plan.compile:
                planner.flat.follow(replace(planner.flat.plan, compile=False))
                say(f"Compiling is off, because {reason}.")
            else:
                self._use_stock_step(reason)
        return None

    def _repeat_on_stock_step(self, model: nn.Module, examples: list[Example]) -> Tensor:
        self._examples = None
        if self.token_weighted:  # which counts these tokens again
            self.tokens_trained -= sum(len(example.ids) for example in examples)
        batches, items = self._count_for_stock_step(self._batches, self.args.device)
        losses = []
        for number, batch in enumerate(batches, 1):
            self.accelerator.sync_gradients = number == len(batches)
            losses.append(super().training_step(model, batch, items))
        return torch.stack(losses).sum()

    def _record(self, mode: str, totals: Tensor, examples: list[Example]) -> None:
        """For subclasses that log more: this rank's sums of what `_request` asks for, and all ranks' examples."""

    def floating_point_ops(self, inputs: Any) -> int:
        if self._examples is None:
            return super().floating_point_ops(inputs)
        # Upstream counts the parameters again for every batch.
        self._parameter_count = self._parameter_count or self.model.num_parameters(exclude_embeddings=True)
        return 6 * inputs["input_ids"].numel() * self._parameter_count


def _labels(batch: Any) -> int:
    return int((batch["labels"][..., 1:] != IGNORE).sum())
