"""Fit the fast step into Trainer's loop.

The loop counts its batches to find the end of a step, so their number must not change. All of them are read at
once, and the whole step runs in the call for the last.
"""

import gc
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.data_loader import DataLoaderShard
from torch import Tensor, nn

from hf_ext.callbacks import NEFTuneCallback
from hf_ext.model.quantize import keep_4bit_trainable
from hf_ext.step.fast_step import average_gradients, train_step
from hf_ext.step.flat_model import FlatModel
from hf_ext.step.head import LOSS
from hf_ext.step.memory.budget import budget_bytes
from hf_ext.step.memory.trial import is_out_of_memory
from hf_ext.step.planner import Planner, compiling_repays, one_line
from hf_ext.step.rows.examples import IGNORE, Example, Unsupported, unpack
from hf_ext.step.rows.plan import Plan
from hf_ext.system import ranks
from hf_ext.system.console import say
from hf_ext.system.errors import RunError
from hf_ext.trainer import workload
from hf_ext.trainer.compatibility import require_known_upstream
from hf_ext.trainer.host_loading import HostLoading


def gather(value: Any) -> list[Any]:
    """`value` from each of the trainer's ranks. The user's code may have a process group that is not the trainer's."""
    return ranks.gather(value) if PartialState().num_processes > 1 else [value]


class _OutOfMemory(Unsupported):
    pass


def _setback(error: Exception) -> Exception:
    """What all ranks are told of one's error. Whatever stopped the fast step, the stock one may run."""
    if isinstance(error, RunError):
        return error
    return (_OutOfMemory if is_out_of_memory(error) else Unsupported)(one_line(error))


class FastTraining(HostLoading):
    #: Why the stock step runs, if it does.
    stock_reason: str | None = None
    #: The fields of an earlier launch's plan, to follow again if it still fits.
    saved_plan: dict[str, Any] | None = None
    #: Real tokens, over all ranks, in this call of `train`.
    tokens_trained = 0
    #: For padded causal-LM batches: on the stock step too, count tokens and give each labelled one the same weight.
    token_weighted = False

    neftune_noise_alpha: float | None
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
        capped = self.args.device.type == "cuda" and getattr(self.args, "max_memory_MB", None)
        if capped:
            # Under a cap the allocator gives back its cache before it grows.
            before = torch.cuda.get_per_process_memory_fraction(self.args.device)
            share = capped * 2**20 / torch.cuda.get_device_properties(self.args.device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(before, share), self.args.device)
        try:
            return super().train(*args, **kwargs)
        finally:
            self._release_weights()  # a merge or generation may need the room
            if capped:
                torch.cuda.set_per_process_memory_fraction(before, self.args.device)

    def _prepare_for_training(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        model, loader = super()._prepare_for_training(max_steps, *args, **kwargs)
        self.tokens_trained, self._parameter_count = 0, None
        self._plan_step(self.train_dataset, max_steps)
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
            with ranks.together(_setback, gather):
                planner = self._settled_planner(dataset, steps)
            self._planner, self.stock_reason = planner, None
        except Unsupported as error:
            self._use_stock_step(str(error))

    def _settled_planner(self, dataset: Any, steps: int) -> Planner:
        model: Any = getattr(self.model, "_orig_mod", self.model)
        keep_4bit_trainable(model)
        self._check_settings()
        flat = FlatModel(model, self.args.device, workload.autocast_dtype(self))
        if any(gather(flat.is_hooked())):
            raise Unsupported("a hook on the model or its output head expects the whole batch")
        context = getattr(flat.parts.config, "max_position_embeddings", None) or 2**20
        # Ranks may hold different data, and must still come to one plan.
        longest, mean, known = zip(*gather(workload.example_sizes(self, dataset, context)), strict=True)
        work = workload.describe_work(self, flat, max(longest))
        compile = workload.chosen(self.args, "torch_compile")
        if compile is None:
            compile = compiling_repays(steps * work.examples * max(mean), model.num_parameters(), steps, work.gpu)
        planner = Planner(flat, work, budget_bytes(flat.device, getattr(self.args, "max_memory_MB", None)), gather)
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
        with suppress(Exception):  # What stopped the fast step's estimate may stop this one, which is only advice.
            if changed and self.is_in_train and (warning := workload.stock_step_warning(self)):
                say(warning)

    def _read_examples(self, flat: FlatModel, batches: list[Any]) -> list[Example]:
        """The examples of all ranks' batches. If one rank raises Unsupported, all do."""
        try:
            mine: list[Example] | str = [example for batch in batches for example in unpack(batch)]
        except Unsupported as error:
            mine = str(error)
        shares = gather(mine)
        if reasons := [share for share in shares if isinstance(share, str)]:
            raise Unsupported(reasons[0])
        examples = [example for share in shares for example in share]
        if any(len(example.ids) > flat.parts.longest for example in examples):
            raise Unsupported("an example is so long that RoPE would rescale the others in its row")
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
            counts = gather([(int(batch["attention_mask"].sum()), _labels(batch)) for batch in batches])
            tokens, labels = np.sum(counts, (0, 1)).tolist()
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
        if any(gather(self._planner.flat.is_stale())):  # a callback has changed the adapters, or added a hook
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
        return totals[LOSS] * (self.args.world_size / max(1, sum(example.labelled for example in examples)))

    def _run_step(self, model: nn.Module, examples: list[Example]) -> Tensor | None:
        """The sums of the loss's statistics, or None if the stock step must take over."""
        # DDP's static graph must reduce in every pass. An engine's buffers, and the other ranks, hold part of a step.
        ddp = model if isinstance(model, nn.parallel.DistributedDataParallel) and not model.static_graph else None
        repeatable = ddp or not (self.args.world_size > 1 or self.is_deepspeed_enabled)
        while planner := self._planner:
            if planner.watermark:
                planner.watermark.check()
            if not repeatable:
                return train_step(planner.flat, model, self.accelerator, examples)
            try:
                with ranks.together(_setback, gather):
                    totals = train_step(planner.flat, ddp.module if ddp else model, self.accelerator, examples)
            except Unsupported as error:
                full, reason = isinstance(error, _OutOfMemory), str(error)
            else:
                if ddp:
                    average_gradients(ddp)
                return totals
            model.zero_grad()
            gc.collect()  # The errors' tracebacks hold the failed pass's tensors.
            if full:
                planner.shrink(max(len(example.ids) for example in examples))
                say(f"Out of memory, so this step is repeated with {planner.flat.plan.describe()}.")
            elif planner.flat.plan.compile:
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
        """For subclasses that log more: this rank's sums of the loss's statistics, and all ranks' examples."""

    def floating_point_ops(self, inputs: Any) -> int:
        if self._examples is None:
            return super().floating_point_ops(inputs)
        # Upstream counts the parameters again for every batch.
        self._parameter_count = self._parameter_count or self.model.num_parameters(exclude_embeddings=True)
        return 6 * inputs["input_ids"].numel() * self._parameter_count


def _labels(batch: Any) -> int:
    return int((batch["labels"][..., 1:] != IGNORE).sum())
