"""Train, and leave final/ with the records that describe it."""

import math
from typing import Any

from hf_ext.data.prepare import PreparedData
from hf_ext.export.base_files import origin_of_run
from hf_ext.export.final import export_final
from hf_ext.outputs import owned
from hf_ext.report.verdict import flat_rewards
from hf_ext.runner.loop.divergence import Diverged, check_weights
from hf_ext.runner.loop.step_end import RunLoop
from hf_ext.runner.takeover import set_earlier_merge_aside
from hf_ext.step.memory.budget import peak_bytes
from hf_ext.system.console import say
from hf_ext.system.ranks import failing_together, gather_numbers


def train(trainer: RunLoop, data: PreparedData) -> None:
    claim, folder, records, tokenizer = trainer.claim, trainer.claim.folder, trainer.records, trainer.processing_class
    origin = origin_of_run(trainer.recipe.model, trainer.recipe.settings, claim.record)
    with trainer.signals.deferred():
        try:
            trainer.train(resume_from_checkpoint=str(claim.checkpoint) if claim.checkpoint else None)
        finally:
            trainer.progress.close()
            records.write_state()

    state = trainer.state
    with trainer.last_good.named():
        if trainer.run_state["skipped_steps"] and not trainer.run_state["loss_steps"]:
            raise Diverged("no step had a finite loss and gradient")
        check_weights(trainer.model, state.global_step)
        restored = trainer.args.load_best_model_at_end and state.best_model_checkpoint
        final_step = state.best_global_step if restored else state.global_step
        if trainer.losses_step != final_step or final_step != state.global_step:
            trainer.measure_held_out()
        metrics = _metrics(trainer) | {"final_step": final_step}
        if not math.isfinite(metrics.get("eval_loss", 0)):
            raise Diverged(f"the held-out loss after step {final_step} is {metrics['eval_loss']}")
    trainer.say_if_16_bits_lose_the_gain(metrics)
    records.take_over()
    if claim.record.extending and trainer.recipe.model.finetune_type == "full" and trainer.is_world_process_zero():
        owned.give_up(folder.final, claim.record.run_id)  # It may be another run's base.
    if "ref" in getattr(trainer.bare_model, "peft_config", ()):  # TRL's copy of the adapter that the run began with
        trainer.bare_model.delete_adapter("ref")
    export_final(trainer, tokenizer, folder.final, data.stop_token_ids, origin)
    metrics |= trainer.scoring.finish(final_step, metrics["eval_loss"]) if data.eval else {}
    for advice in [] if data.eval else flat_rewards(state.log_history):  # Otherwise the verdict gives it.
        say(advice)
    with failing_together(folder.path):
        if trainer.is_world_process_zero():
            set_earlier_merge_aside(folder)
            folder.update_metrics(metrics, anew=True)
            records.write_run(folder, trained=True)


def _metrics(trainer: RunLoop) -> dict[str, Any]:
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
