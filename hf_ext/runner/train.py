"""Train, and leave final/ with the records that describe it."""

import math
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from transformers import TrainerCallback

from hf_ext.data import PreparedData
from hf_ext.export.final import export_final
from hf_ext.export.origin import origin_in_recipe
from hf_ext.outputs.folder import write_json
from hf_ext.report.samples import Samples
from hf_ext.runner.announce import say_plan
from hf_ext.runner.divergence import check_weights, diverged
from hf_ext.runner.rounding import say_if_16_bits_lose_the_gain
from hf_ext.runner.run_trainer import RunTrainer
from hf_ext.runner.takeover import set_earlier_merge_aside
from hf_ext.step.memory.budget import peak_bytes
from hf_ext.system.ranks import failing_together, gather_numbers

REFRESH_SECONDS = 30  # of trainer_state.json, which `hf-ext report` reads during a run


def train(trainer: RunTrainer, tokenizer: Any, data: PreparedData) -> None:
    claim, folder = trainer.claim, trainer.claim.folder
    origin = origin_in_recipe(trainer.recipe.model)
    records, samples = _Records(trainer), Samples(trainer, tokenizer, data, folder)
    trainer.add_callback(records)
    trainer.add_callback(samples)
    with trainer.signals.deferred():
        try:
            trainer.train(resume_from_checkpoint=str(claim.checkpoint) if claim.checkpoint else None)
        finally:
            trainer.progress.close()
            records.write_state()

    state = trainer.state
    with trainer.last_good.named():
        if trainer.run_state["skipped_steps"] and not trainer.run_state["loss_steps"]:
            raise diverged("no step had a finite loss and gradient")
        check_weights(trainer.model, state.global_step)
        restored = trainer.args.load_best_model_at_end and state.best_model_checkpoint
        final_step = state.best_global_step if restored else state.global_step
        if trainer.losses_step != final_step or final_step != state.global_step:
            trainer.measure_held_out()
        metrics = _metrics(trainer) | {"final_step": final_step}
        if not math.isfinite(metrics.get("eval_loss", 0)):
            raise diverged(f"the held-out loss after step {final_step} is {metrics['eval_loss']}")
    say_if_16_bits_lose_the_gain(trainer, metrics)
    records.take_over()
    export_final(trainer, tokenizer, folder.final, data.stop_token_ids, origin)
    samples.finish(trainer.losses)
    claim.record.trained = True
    with failing_together(folder.path):
        if trainer.is_world_process_zero():
            set_earlier_merge_aside(folder)
            folder.update_metrics(metrics)
            trainer.write_record(folder)


class _Records(TrainerCallback):
    """Shows the plan, and keeps run.json and trainer_state.json current."""

    def __init__(self, trainer: RunTrainer) -> None:
        self.trainer = trainer
        self.written_at = -math.inf

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            if not self.trainer.claim.earlier_run:
                self.trainer.write_record(self.trainer.claim.folder)
            say_plan(self.trainer)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self.trainer.guard.skipped:
            self.take_over()

    def take_over(self) -> None:
        claim = self.trainer.claim
        if claim.earlier_run:
            with failing_together(claim.folder.path):
                claim.take_over(self.trainer.recipe)
                if self.trainer.is_world_process_zero():
                    self.trainer.write_record(claim.folder)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if time.monotonic() - self.written_at > REFRESH_SECONDS:
            self.write_state()

    def write_state(self) -> None:
        state = self.trainer.state
        if state.is_world_process_zero and state.global_step and not self.trainer.claim.earlier_run:
            self.written_at = time.monotonic()
            with suppress(OSError):  # A full disk is for the next checkpoint to report, and must not hide that report.
                write_json(self.trainer.claim.folder.trainer_state, asdict(state))


def _metrics(trainer: RunTrainer) -> dict[str, Any]:
    state, totals = trainer.state, trainer.run_state
    before: dict[str, Any] = next((row for row in state.log_history if row["step"] == 0 and "eval_loss" in row), {})
    return {
        "train_loss": trainer.train_loss,
        **{f"initial_{key}": value for key, value in before.items() if key.endswith("loss")},
        **trainer.held_out_metrics(),
        "steps": state.global_step,
        "skipped_steps": totals["skipped_steps"],
        "epochs": None if trainer.batches.is_stream else state.epoch,
        "tokens": totals["tokens"],
        "train_runtime": totals["seconds"],
        "tokens_per_second": trainer.tokens_per_second,
        "peak_memory_MB": round(gather_numbers([peak_bytes(trainer.args.device.type == "cuda")]).max().item() / 2**20),
    }
