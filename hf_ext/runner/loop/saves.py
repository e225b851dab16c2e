"""A run's checkpoints: what goes into one, and which old ones stay."""

from pathlib import Path
from typing import Any

from hf_ext.outputs.checkpoints import Checkpoint, surplus
from hf_ext.outputs.folder import OutputFolder
from hf_ext.runner.loop.divergence import LastGood, check_weights
from hf_ext.runner.loop.wiring import Wiring
from hf_ext.system.errors import RunError
from hf_ext.system.ranks import gather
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
        try:
            return super().get_batch_samples(*args, **kwargs)
        except RunError as error:  # A stream's, which every rank gets at the same step.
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
