"""A run's checkpoints: what goes into one, which old ones stay, and going on exactly where one stopped."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import EarlyStoppingCallback

from hf_ext.outputs.checkpoints import Checkpoint, surplus
from hf_ext.outputs.folder import OutputFolder
from hf_ext.runner.loop.divergence import LastGood, check_weights
from hf_ext.runner.loop.wiring import Wiring
from hf_ext.system.console import say
from hf_ext.system.errors import RunError
from hf_ext.system.ranks import from_rank_zero, gather
from hf_ext.system.signals import Stopped


class Saves(Wiring):
    _saved_step = -1

    @property
    def may_save(self) -> bool:
        return self.args.save_strategy != "no" and self.records.owns_folder

    @property
    def last_good(self) -> LastGood:
        origin = [self.claim.checkpoint.parent] if self.claim.checkpoint else []
        return LastGood(self.run_state, [self.claim.folder.path, *origin])

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        with self._saving_on_failure():  # of a stream
            return super().get_batch_samples(*args, **kwargs)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Around what comes before a step's passes, and fails on every rank or on none."""
        try:
            yield
        except RunError as error:
            step = self.state.global_step
            if step == self._initial_global_step or not self.may_save:
                raise
            self._save_once()
            if self.signals.received:  # A scheduler's signal reaches the tokenizing processes too.
                raise Stopped(self.signals.received) from None
            raise type(error)(f"{error} Saved step {step}, from which the run can go on.") from None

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
        self.records.write_run(OutputFolder(folder))
        OutputFolder(folder).write_recipe(self.recipe.settings, rows_in=self.claim.folder.path.absolute())

    def remove_checkpoint(self, checkpoint: Checkpoint) -> None:
        if not self.last_good.spares(checkpoint.step):
            checkpoint.discard()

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
            if self.claim.record.extending and self.state.global_step < self.state.max_steps:
                say("This run had stopped early, so it goes no further. More steps would not have changed that.")
            self.control.should_training_stop = True  # From a run's last checkpoint, upstream would take one more step.
            return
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
        # If the run is being extended, the saved learning rate is of a shorter schedule.
        self._advance_schedule(getattr(self.lr_scheduler, "last_epoch", 0))

    def _load_scaler(self, checkpoint: str) -> None:
        if self.accelerator.scaler is not None:  # The checkpoint may come from a machine that needed fp16.
            super()._load_scaler(checkpoint)

    def _advance_schedule(self, step: int) -> None:
        if isinstance(self.lr_scheduler, torch.optim.lr_scheduler.LambdaLR):  # The others follow the held-out loss.
            self.lr_scheduler.last_epoch = step - 1
            self.lr_scheduler.step()

    def _stopper(self) -> Any:
        return next((c for c in self.callback_handler.callbacks if isinstance(c, EarlyStoppingCallback)), None)
