"""The end of a step: judge it, count it, and then log, evaluate, save or stop."""

import math
import time
from collections.abc import Callable
from typing import Any

from transformers import DefaultFlowCallback

from hf_ext.runner.loop.divergence import skip_bad_steps
from hf_ext.runner.loop.held_out_losses import HeldOutLosses, TokenLosses
from hf_ext.runner.loop.saves import Saves
from hf_ext.runner.loop.wiring import RunConfig
from hf_ext.step.fast_step import contagious
from hf_ext.system.ranks import gather_numbers
from hf_ext.system.signals import Stopped
from hf_ext.trainer import TrainingArguments

SAVE_SECONDS = 15 * 60


class RunLoop(Saves, HeldOutLosses):
    _settled_step, _tokens_counted = -1, 0
    _save_due_at = _step_began_at = _unlogged_tokens = _unlogged_seconds = 0.0

    @property
    def tokens_per_second(self) -> float:
        """Over every launch of the run, leaving out the time spent on evaluation and checkpoints."""
        return self.run_state["tokens"] / self.run_state["seconds"] if self.run_state["seconds"] else 0.0

    @property
    def train_loss(self) -> float:
        """The mean over the run's steps, skipped ones aside."""
        return self.run_state["loss_sum"] / max(1, self.run_state["loss_steps"])

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        return contagious(result) if self.is_deepspeed_enabled and not return_outputs else result

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs["tokens_per_second"] = self._unlogged_tokens / self._unlogged_seconds
            self._unlogged_tokens = self._unlogged_seconds = 0.0
            if self.guard.skipped:
                logs["skipped_steps"] = self.run_state["skipped_steps"]
            self._tr_loss.zero_()  # Upstream subtracts the sum from itself, which leaves a NaN in it for good.
            self.guard.restart()
        if "train_loss" in logs:  # Upstream's covers this launch alone.
            logs["train_loss"] = self.train_loss
        super().log(logs, start_time)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        model, loader = super()._prepare_for_training(*args, **kwargs)
        if self.is_deepspeed_enabled:
            skip_bad_steps(model)
        return model, loader

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if not self._step_began_at:
            self._step_began_at = time.monotonic()
            self._save_due_at = self._step_began_at + SAVE_SECONDS
        super()._run_epoch(*args, **kwargs)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> float:
        # After a step that they have skipped, some of DeepSpeed's optimizers give the norm of the one before.
        skipped = self.is_deepspeed_enabled and getattr(model.optimizer, "overflow", False)
        norm = self.guard.inspect(
            self, self._tr_loss, math.inf if skipped else super()._get_grad_norm(model, grad_norm)
        )
        seconds, tokens = time.monotonic() - self._step_began_at, self.tokens_trained - self._tokens_counted
        self._step_began_at += seconds
        self._tokens_counted += tokens
        self._unlogged_tokens += tokens
        self._unlogged_seconds += seconds
        outcome = {"skipped_steps": 1} if self.guard.skipped else {"loss_sum": self.guard.loss, "loss_steps": 1}
        for key, amount in {"tokens": tokens, "seconds": seconds, **outcome}.items():
            self.run_state[key] += amount
        return norm

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        state, step, began = self.state, self.state.global_step, time.monotonic()
        if step == self._settled_step:
            return
        self._settled_step = step
        # Upstream acts on an epoch's end after the step's checkpoint is written, so a resumed run would miss it.
        if state.epoch % 1 == 0:
            DefaultFlowCallback().on_epoch_end(self.args, state, self.control)
        last = self.control.should_training_stop
        self.control.should_log |= self.guard.skipped or (last and self.args.logging_strategy != "no")
        self.control.should_evaluate |= last and bool(self.eval_dataset)
        if self.guard.skipped and self.is_deepspeed_enabled and not self.args.fp16:
            self._advance_schedule(step)
        if not self.guard.in_streak:
            self._vouch()
        self.control.should_save &= self.may_save
        with self.last_good.named():
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
            self.guard.stop_if_diverged(step)
            due = self.is_world_process_zero() and time.monotonic() >= self._save_due_at
            stop, due = gather_numbers([self.signals.received, due]).amax(0).tolist()
            best = self.args.load_best_model_at_end and state.best_global_step == step
            if self.may_save and (stop or due or best or self.control.should_training_stop):
                self._save_once()
        if step == self._saved_step:
            self._save_due_at = time.monotonic() + SAVE_SECONDS
            measured = self.held_out_metrics().get("eval_loss") if self.losses_step == step else None
            # No step follows the last, so without held-out rows its checkpoint is taken on trust, as final/ is.
            if not self.guard.in_streak and (last if measured is None else math.isfinite(measured)):
                self._vouch()
        if stop:
            saved = f"Saved step {step}. Run the same command again to go on."
            saved += f" That step was skipped. {self.last_good.advice()}" if self.guard.skipped else ""
            why = 'save_strategy is "no"' if self.records.owns_folder else "every step was skipped"
            raise Stopped(int(stop), saved if self.may_save else f"Nothing was saved, because {why}.")
        self._step_began_at += time.monotonic() - began


class _Arguments(TrainingArguments, RunConfig):
    pass


class RunTrainer(RunLoop, TokenLosses):
    """Of supervised tuning. objective_runs.py has the others."""

    arguments, token_weighted = _Arguments, True

    def __init__(self, *, load: Callable[[], Any], batches: Any, **kwargs: Any) -> None:
        # The planner must know the longest example of any epoch.
        rows = batches.epochs(None) if batches.epochs else batches.dataset
        super().__init__(model=load(), batches=batches, train_dataset=rows, **kwargs)
