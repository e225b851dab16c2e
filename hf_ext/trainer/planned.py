"""What the trainer of any objective needs of the fast step: its plan, and a way back to the stock step."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from accelerate.data_loader import DataLoaderShard
from torch import nn

from hf_ext.callbacks import NEFTuneCallback
from hf_ext.engines.tensors import as_saved
from hf_ext.model.quantize import keep_4bit_trainable
from hf_ext.step.exact import in_fp32
from hf_ext.step.fast_step import average_gradients, reducing_later
from hf_ext.step.flat_model import FlatModel
from hf_ext.step.head import Request
from hf_ext.step.memory.budget import budget_bytes
from hf_ext.step.planner import Planner, compiling_repays
from hf_ext.step.rows.examples import Example, Unsupported
from hf_ext.step.rows.plan import Plan
from hf_ext.step.setbacks import CompilerFailed, OutOfMemory, setback
from hf_ext.step.stock_model import StockModel
from hf_ext.system.console import say
from hf_ext.system.heap import keeping_freed_memory, return_freed_memory
from hf_ext.system.ranks import gather, together
from hf_ext.trainer import workload
from hf_ext.trainer.compatibility import require_known_upstream
from hf_ext.trainer.sharding import Sharding
from hf_ext.trainer.stock_step import plan_stock_step, regrouping

T = TypeVar("T")


class PlannedTraining(Sharding):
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
    _request = Request()
    _planner: Planner | None = None
    _padded: StockModel | None = None  # what runs the stock step, if that regroups the examples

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
        self.tokens_trained = 0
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
            self._planner, self._padded, self.stock_reason = planner, None, None
        except Unsupported as error:
            self._use_stock_step(str(error), regroup=steps > 0)

    def _settled_planner(self, dataset: Any, steps: int) -> Planner:
        model, ranks = self.bare_model, self.args.world_size
        keep_4bit_trainable(model)
        self._check_settings()
        flat = FlatModel(model, self.args.device, workload.autocast_dtype(self))
        if obstacle := flat.hooks().obstacle:
            raise Unsupported(obstacle)
        # Ranks may hold different data, and must still come to one plan.
        longest, mean, known = zip(*gather(self._example_sizes(dataset), ranks), strict=True)
        work = workload.describe_work(self, model, max(1, *longest))
        budget = budget_bytes(flat.device, getattr(self.args, "max_memory_MB", None))
        planner, compile = Planner(flat, work, budget, self._request), workload.chosen(self.args, "torch_compile")
        if compile is None:
            compile = compiling_repays(steps * work.examples * max(mean), planner.footprint.active, steps, work.gpu)
        saved = Plan(**self.saved_plan) if self.saved_plan and steps else None
        held = workload.state_held(self, planner.footprint)
        planner.settle(steps > 0, compile and steps > 0, saved, held, strict=all(known))
        return planner

    def _example_sizes(self, dataset: Any) -> tuple[int, float, bool]:
        return workload.example_sizes(self, self.bare_model, dataset)

    def _use_stock_step(self, reason: str, regroup: bool = False) -> None:
        if changed := reason != self.stock_reason:
            say(f"Using the stock step, because {reason}.")
        self._release_weights()
        self._planner, self.stock_reason = None, reason
        self._padded = regrouping(self) if regroup and self._may_regroup() else None
        plan_stock_step(self, self._padded, warn=changed and self.is_in_train)

    def _may_regroup(self) -> bool:
        """Whether the stock step's loss is the same in other batches."""
        return False

    def _begin_step(self, model: nn.Module) -> None:
        """What Trainer's `training_step` does first, and a new plan if one is due."""
        # A callback may have changed the adapters, or added a hook.
        if self._planner and any(gather(self._planner.flat.is_stale(), self.args.world_size)):
            self._plan_step(self.train_dataset, self.state.max_steps)
        # Setting the mode visits every module, which takes as long as a small step on a GPU.
        if not (model.training and self.model.training) or self.state.global_step == self._initial_global_step:
            model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()

    def _run_step(
        self, model: nn.Module, step: Callable[[FlatModel, nn.Module], T], examples: list[Example]
    ) -> T | None:
        """What `step` gives, or None if the stock step must take over. It is repeated where that can mend a setback.

        `step` accumulates the gradient of all ranks' `examples`, given the flat model and the module to `run` through.
        """
        model = getattr(model, "_orig_mod", model)
        # An engine's buffers, and the other ranks, hold part of a step.
        ddp = reducing_later(model)
        repeatable = ddp or not (self.args.world_size > 1 or self.is_deepspeed_enabled)
        while planner := self._planner:
            if planner.watermark:
                planner.watermark.check()
            if not repeatable:
                return step(planner.flat, model)
            try:
                with together(setback, self.args.world_size):
                    result = step(planner.flat, ddp.module if ddp else model)
            except Unsupported as error:
                kind, reason = type(error), str(error)
            else:
                if ddp:
                    average_gradients(ddp)
                return result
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

    @contextmanager
    def _in_fp32(self, rounded_to: torch.dtype | None = None) -> Iterator[None]:
        sized = self._planner.flat.sized_for_fp32(unfused=bool(rounded_to)) if self._planner else nullcontext()
        model, device = self.bare_model, self.args.device
        with sized, as_saved(model, device, bool(rounded_to)), in_fp32(model, device, rounded_to):
            yield

    def _plan_evaluation(self, dataset: Any) -> None:
        flat = self._planner.flat if self._planner else None
        if flat is None and self.stock_reason:
            return
        if flat is None or flat.model is not self.bare_model or any(gather(flat.is_stale(), self.args.world_size)):
            self._plan_step(*((self.train_dataset, self.state.max_steps) if self.is_in_train else (dataset, 0)))

    def _passes(self) -> StockModel:
        return (
            self._planner.flat
            if self._planner
            else StockModel(self.model, self.args.device, workload.autocast_dtype(self))
        )
