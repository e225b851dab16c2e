"""Keep run.json and trainer_state.json current, and take the folder over from a run that is overwritten."""

import math
import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from transformers import TrainerCallback

from hf_ext.outputs.folder import OutputFolder, write_json
from hf_ext.system.ranks import failing_together

REFRESH_SECONDS = 30  # of trainer_state.json, which `hf-ext report` reads during a run


class Records(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self.trainer, self.folder, self.written_at = trainer, trainer.claim.folder, -math.inf
        #: Until a step has been taken, the folder may hold a run to overwrite or extend, and nothing is written to it.
        self.owns_folder = trainer.claim.replaces is None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero and self.owns_folder:
            self.write_run(self.folder)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self.trainer.guard.skipped:
            self.take_over()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if time.monotonic() - self.written_at > REFRESH_SECONDS:
            self.write_state()

    def take_over(self) -> None:
        if not self.owns_folder:
            with failing_together(self.folder.path):
                if self.trainer.is_world_process_zero():
                    self.trainer.claim.take_over(self.trainer.recipe)
                    self.write_run(self.folder)
            self.owns_folder = True

    def write_run(self, folder: OutputFolder, trained: bool = False) -> None:
        """With the plan as it is now."""
        plan, reason = self.trainer.plan and asdict(self.trainer.plan), self.trainer.stock_reason
        record = replace(self.trainer.claim.record, plan=plan, stock_reason=reason)
        folder.write_run(replace(record, trained=True, extending=False) if trained else record)

    def write_state(self) -> None:
        state = self.trainer.state
        if state.is_world_process_zero and state.global_step and self.owns_folder:
            self.written_at = time.monotonic()
            with suppress(OSError):  # A full disk is for the next checkpoint to report, and must not hide that report.
                write_json(self.folder.trainer_state, asdict(state))
