"""The Trainer that a recipe runs on: our data order, held-out losses by source, and checkpoints that resume exactly."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import DefaultFlowCallback, EarlyStoppingCallback, PrinterCallback, ProgressCallback

from hf_ext.outputs.checkpoints import Checkpoint, surplus
from hf_ext.outputs.folder import OutputFolder
from hf_ext.recipe import Recipe
from hf_ext.runner.divergence import DivergenceGuard, LastGood, check_weights, skip_bad_steps
from hf_ext.runner.ownership import Claim
from hf_ext.runner.progress import Progress
from hf_ext.runner.saved_plans import Launch, leave_smaller_plan, saved_plan
from hf_ext.step.fast_step import contagious
from hf_ext.step.memory.trial import is_out_of_memory
from hf_ext.system.console import say
from hf_ext.system.errors import RunError
from hf_ext.system.ranks import Stranded, from_rank_zero, gather, gather_numbers
from hf_ext.system.signals import Signals, Stopped
from hf_ext.trainer import Trainer

SAVE_SECONDS = 15 * 60


class RunTrainer(Trainer):
    token_weighted = True
    control: Any

    def __init__(
        self, *, recipe: Recipe, claim: Claim, batches: Any, held_out: dict[str, Any], signals: Signals, **kwargs: Any
    ) -> None:
        super().__init__(train_dataset=batches.dataset, eval_dataset=held_out or None, **kwargs)
        self.recipe, self.claim, self.batches, self.held_out = recipe, claim, batches, held_out
        self.guard = DivergenceGuard()
        self.signals = signals
        self.wants_bar = not recipe.training.get("disable_tqdm")
        self.progress = Progress(self)
        self.remove_callback(ProgressCallback)
        self.remove_callback(PrinterCallback)
        self.add_callback(self.progress)
        self.losses: dict[str, list[Any]] = {}  # each held-out example's, as of `losses_step`
        self.losses_step = self._saved_step = self._settled_step = -1
        self._save_due_at = self._step_began_at = 0.0
        self._tokens_counted = 0
        self._unlogged_tokens = self._unlogged_seconds = 0.0

    @property
    def tokens_per_second(self) -> float:
        """Over every launch of the run, leaving out the time spent on evaluation and checkpoints."""
        return self.run_state["tokens"] / self.run_state["seconds"] if self.run_state["seconds"] else 0.0

    @property
    def train_loss(self) -> float:
        """The mean over the run's steps, skipped ones aside."""
        return self.run_state["loss_sum"] / max(1, self.run_state["loss_steps"])

    @property
    def last_good(self) -> LastGood:
        origin = [self.claim.checkpoint.parent] if self.claim.checkpoint else []
        return LastGood(self.run_state, [self.claim.folder.path, *origin])

    # ---- Memory ----

    def take_over_plan(self, smaller: Launch | None) -> None:
        """Follow the plan that a launch left when it ran out of memory, or else the checkpoint's."""
        self.saved_plan = saved_plan(smaller, self.recipe, self.claim)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._outliving_full_memory():
            return super().train(*args, **kwargs)

    @contextmanager
    def _outliving_full_memory(self) -> Iterator[None]:
        """For where a step cannot be repeated: inside an engine, the optimizer or an evaluation."""
        try:
            yield
        except (Exception, Stranded) as error:
            if not is_out_of_memory(error.__cause__ if isinstance(error, Stranded) else error):
                raise
            longest = max((len(example.ids) for example in self._examples or ()), default=0)
            if self._planner:
                advice = leave_smaller_plan(self._planner, longest, self.claim)
            elif self.stock_reason:
                advice = "Lower per_device_train_batch_size or max_length."
            else:
                advice = "No step had begun. Use lora or qlora, more devices, or an engine that splits more."
            raise RunError(f"Out of memory. {advice}") from None

    # ---- Data, optimizer and evaluation ----

    def get_train_dataloader(self) -> Any:
        return self.batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader.skip(num_batches)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().get_batch_samples(*args, **kwargs)
        except RunError as error:  # A stream's, which every rank gets at the same step.
            step = self.state.global_step
            if step == self._initial_global_step or self.args.save_strategy == "no":
                raise
            self._save_once()
            if self.signals.received:  # A scheduler's signal reaches the tokenizing processes too.
                raise Stopped(self.signals.received) from None
            raise type(error)(f"{error} Saved step {step}, from which the run can go on.") from None

    def get_decay_parameter_names(self, model: Any) -> list[str]:
        if self.recipe.training.get("optim") == "adam_torch":
            return [name for name, _ in model.named_parameters()]
        return super().get_decay_parameter_names(model)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        return contagious(result) if self.is_deepspeed_enabled and not return_outputs else result

    def measure_held_out(self) -> None:
        with self._outliving_full_memory():
            self.losses = {name: self.example_losses(dataset) for name, dataset in self.held_out.items()}

    def held_out_metrics(self) -> dict[str, float]:
        """The mean over trained tokens: of all sources together, and of each if there are several."""
        groups = {"eval_loss": [loss for losses in self.losses.values() for loss in losses]}
        if len(self.losses) > 1:
            groups |= {f"eval_{name}_loss": losses for name, losses in self.losses.items()}
        return {
            key: sum(loss.loss_sum for loss in losses) / sum(loss.labelled for loss in losses)
            for key, losses in groups.items()
            if losses
        }

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        self.measure_held_out()
        self.losses_step = self.state.global_step
        metrics = self.held_out_metrics()
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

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

    # ---- The end of a step ----

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        model, loader = super()._prepare_for_training(*args, **kwargs)
        if self.is_deepspeed_enabled:
            skip_bad_steps(model)
        return model, loader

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
        self.control.should_evaluate |= last and bool(self.held_out)
        if self.guard.skipped and self.is_deepspeed_enabled and not self.args.fp16:
            self._advance_schedule(step)
        if not self.guard.in_streak:
            self._vouch()
        # Until a step has been taken, the checkpoints in the folder may be those of a run that is to be overwritten.
        saves = self.args.save_strategy != "no" and not self.claim.earlier_run
        self.control.should_save &= saves
        with self.last_good.named():
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
            self.guard.stop_if_diverged(step)
            due = self.is_world_process_zero() and time.monotonic() >= self._save_due_at
            stop, due = gather_numbers([self.signals.received, due]).amax(0).tolist()
            best = self.args.load_best_model_at_end and state.best_global_step == step
            if saves and (stop or due or best or self.control.should_training_stop):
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
            why = "every step was skipped" if self.claim.earlier_run else 'save_strategy is "no"'
            raise Stopped(int(stop), saved if saves else f"Nothing was saved, because {why}.")
        self._step_began_at += time.monotonic() - began

    # ---- Checkpoints ----

    def _save_once(self) -> None:
        if self.state.global_step != self._saved_step:
            self._save_checkpoint(self.model_wrapped, None)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        gather(None)  # The run may end next, and rank 0 must not be taken for stuck while it clears up.

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        check_weights(self.model, self.state.global_step)
        self._saved_step = self.state.global_step
        self.last_good.note_save(self._saved_step, self.guard.in_streak)
        super()._save_checkpoint(model, trial)

    def _vouch(self) -> None:
        """The newest checkpoint is good, so what was spared for its sake can go."""
        if (step := self.last_good.vouch()) is None or not self.args.should_save:
            return
        newest = Checkpoint(self.claim.folder.path / f"checkpoint-{step}")
        if newest.run_id == self.claim.record.run_id:  # It may be another folder's.
            for old in surplus(newest, self.args.save_total_limit, self.state.best_model_checkpoint, self._whole_steps):
                self.remove_checkpoint(old)

    def add_to_checkpoint(self, folder: Path) -> None:
        self.write_record(OutputFolder(folder))
        OutputFolder(folder).write_recipe(self.recipe.settings)

    def write_record(self, folder: OutputFolder) -> None:
        """run.json, with the plan as it is now."""
        record = self.claim.record
        record.plan, record.stock_reason = asdict(self.plan) if self.plan else None, self.stock_reason
        folder.write_run(record)

    def remove_checkpoint(self, checkpoint: Checkpoint) -> None:
        if not self.last_good.spares(checkpoint.step):
            checkpoint.discard()

    # ---- Resuming ----

    def _init_training_state(self, max_steps: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        position = super()._init_training_state(max_steps, *args, **kwargs)
        self.state.compute_steps(self.args, max_steps)  # Upstream keeps the checkpoint's logging and saving intervals.
        totals = dict.fromkeys(["loss_sum", "loss_steps", "skipped_steps", "tokens", "seconds"], 0)
        self.run_state.update(totals | self.run_state, run_id=self.claim.record.run_id)
        if self.batches.is_stream:
            self.batches.trained = self.run_state.setdefault("stream", {})
        if self.claim.checkpoint and not self.last_good.steps:
            self.last_good.note_save(self.state.global_step, in_streak=False)
        if stopper := self._stopper():
            saved = self.state.stateful_callbacks.setdefault(type(stopper).__name__, stopper.state())
            vars(stopper).update(saved["attributes"])
        if self.claim.checkpoint and self.args.load_best_model_at_end and self.state.best_global_step:
            self._find_best([self.claim.checkpoint.parent, self.claim.folder.path])
        return position

    def _find_best(self, folders: list[Path]) -> None:
        """By its step, not its recorded path: the folder may have been moved."""
        state = self.state
        places = (Checkpoint(folder / f"checkpoint-{state.best_global_step}") for folder in folders)
        state.best_model_checkpoint = from_rank_zero(next((str(p.path) for p in places if p.damage() is None), None))
        if state.best_model_checkpoint is None:
            say(f"The best checkpoint, of step {state.best_global_step}, is lost. The best from here on will be kept.")
            state.best_global_step = state.best_metric = None

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        stopper = self._stopper()
        out_of_patience = stopper and stopper.early_stopping_patience_counter >= stopper.early_stopping_patience
        if self.state.global_step >= self.state.max_steps or out_of_patience:
            self.control.should_training_stop = True  # From a run's last checkpoint, upstream would take one more step.
            return
        if not self._step_began_at:
            self._step_began_at = time.monotonic()
            self._save_due_at = self._step_began_at + SAVE_SECONDS
        super()._run_epoch(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        if not Checkpoint(Path(checkpoint)).engine:
            step = self.state.global_step
            say(f"{checkpoint} has no optimizer state, so that starts afresh. The schedule goes on from step {step}.")
            self._advance_schedule(step)
        elif self.is_fsdp_enabled and self.args.optim == "sgd":  # It has no state, which FSDP's loader cannot take.
            scheduler: Any = self.lr_scheduler
            scheduler.load_state_dict(torch.load(Path(checkpoint, "scheduler.pt")))
            for group, rate in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
                group["lr"] = rate
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_scaler(self, checkpoint: str) -> None:
        if self.accelerator.scaler is not None:  # The checkpoint may come from a machine that needed fp16.
            super()._load_scaler(checkpoint)

    def _advance_schedule(self, step: int) -> None:
        if isinstance(self.lr_scheduler, torch.optim.lr_scheduler.LambdaLR):  # The others follow the held-out loss.
            self.lr_scheduler.last_epoch = step - 1
            self.lr_scheduler.step()

    def _stopper(self) -> Any:
        return next((c for c in self.callback_handler.callbacks if isinstance(c, EarlyStoppingCallback)), None)
