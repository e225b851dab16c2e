"""Whether a launch may go on from what an earlier one left, and from which checkpoint."""

import json
from pathlib import Path
from typing import Any

from hf_ext.console import say
from hf_ext.errors import UserError
from hf_ext.outputs.checkpoints import Checkpoint, list_checkpoints
from hf_ext.outputs.folder import OutputFolder, RunRecord
from hf_ext.recipe import Recipe

# These choose how a step is computed. A change keeps the gradient, and calls for a new plan.
PLAN_KEYS = {"max_memory_MB", "activation_checkpointing", "activation_checkpointing_kwargs", "attn_implementation"}
# Any key that is not listed is taken to alter the training.
_HARMLESS_PREFIXES = ("logging_", "log_", "save_", "hub_", "wandb_", "trackio_", "ddp_", "torch_compile", "merge")
_HARMLESS = PLAN_KEYS | {
    *["description", "report_to", "run_name", "project", "disable_tqdm", "push_to_hub", "resume_from_checkpoint"],
    *["cache_dir", "dataset_num_proc", "trust_remote_code", "per_device_eval_batch_size", "skip_memory_metrics"],
    *["include_num_input_tokens_seen", "torch_empty_cache_steps", "use_cpu", "debug"],
}
_EVALUATION_TIMES = {"eval_strategy", "eval_steps", "eval_delay", "eval_on_start"}
_WEIGHTS = ("model_name_or_path", "adapter_name_or_path")
_DATA_PATHS = {"dataset", "eval_dataset"}


def steered_by_evaluation(recipe: Recipe) -> bool:
    """Whether the held-out loss decides anything about the model."""
    keeps_best = recipe.run.early_stopping_patience or recipe.training.get("load_best_model_at_end")
    return bool(keeps_best) or recipe.training.get("lr_scheduler_type") in ("reduce_lr_on_plateau", "greedy")


def changed_settings(saved: dict[str, Any], recipe: Recipe) -> list[str]:
    """The keys that would alter the training, each with both values. Data that has only moved is not among them."""
    now = json.loads(json.dumps(recipe.settings, default=str))
    harmless = set(_HARMLESS)
    if not steered_by_evaluation(recipe):
        harmless |= _EVALUATION_TIMES
    harmless |= {key for key in _WEIGHTS if Path(now.get(key, "?")).is_dir()}
    harmless |= _DATA_PATHS
    if recipe.run.examples_per_step:
        harmless.add("per_device_train_batch_size")
    return [
        f"{key} was {_shown(saved.get(key))} and is now {_shown(now.get(key))}"
        for key in sorted((saved.keys() | now.keys()) - harmless)
        if saved.get(key) != now.get(key) and not key.startswith(_HARMLESS_PREFIXES)
    ]


def differences(earlier: OutputFolder, recipe: Recipe, record: RunRecord) -> list[str]:
    """What keeps this launch, described by `record`, from being the run in `earlier`: a folder or a checkpoint."""
    saved = earlier.read_run()
    found = changed_settings(earlier.read_recipe(), recipe)
    # A stream is known by its first rows here, and by the rows that were trained once it is read again.
    heads = saved.data.get("stream_head"), record.data.get("stream_head")
    if (heads[0] != heads[1]) if all(heads) else (saved.data_fingerprint != record.data_fingerprint):
        found.append(f"the data has changed ({', '.join(source.path for source in recipe.data.sources)})")
    for key, fingerprint in saved.local_weights.items():
        if not found and record.local_weights.get(key) != fingerprint:
            found.append(f"the weights in {recipe.settings[key]} have changed")
    before, now = saved.hardware, record.hardware
    if not found and before["processes"] != now["processes"]:
        if not recipe.run.examples_per_step or recipe.run.scale_lr_by_processes:
            found.append(f"the number of processes was {before['processes']}, and its step size or rate depends on it")
        elif "deepspeed" in recipe.training and not saved.trained:
            found.append(f"DeepSpeed split its checkpoints over {before['processes']} processes")
    return found


def refusal(place: Path, found: list[str], ways_out: str) -> UserError:
    listed = "".join(f"\n  - {difference}" for difference in found)
    return UserError(f"{place} holds a different run:{listed}\nUndo that to go on with it, or {ways_out}.")


def newest_whole(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    for checkpoint in checkpoints:
        if (damage := checkpoint.damage()) is None:
            return checkpoint
        say(f"Passing over {checkpoint.path}: {damage}.")
    return None


def named_checkpoint(recipe: Recipe, record: RunRecord) -> Checkpoint:
    """What `resume_from_checkpoint` names: a checkpoint, or the newest whole one in a folder. It is only read."""
    path = Path(recipe.run.resume_from_checkpoint or "")
    checkpoint = newest_whole(list_checkpoints(path) or [Checkpoint(path)]) if path.is_dir() else None
    if checkpoint is None:
        raise UserError(f"resume_from_checkpoint: {path} holds no whole checkpoint. Name another, or remove the key.")
    if not OutputFolder(checkpoint.path).run.exists():
        say(f"{checkpoint.path} is not from a recipe, so its settings and data order cannot be checked.")
    elif found := differences(OutputFolder(checkpoint.path), recipe, record):
        key = "model_name_or_path" if recipe.model.finetune_type == "full" else "adapter_name_or_path"
        raise refusal(checkpoint.path, found, f"start a new run from its weights with {key}")
    return checkpoint


def refuse_other_engine(checkpoint: Path, engine: str) -> None:
    """Upstream would go on with a new optimizer and schedule, and say nothing."""
    saved = Checkpoint(checkpoint).engine
    if saved is None and engine != "Trainer":
        raise UserError(
            f"{checkpoint} has no optimizer state, and {engine} cannot resume without it. Start a new run from its "
            "weights, with model_name_or_path or adapter_name_or_path."
        )
    if saved not in (None, engine):
        raise UserError(
            f"{checkpoint} holds {saved}'s optimizer state, which {engine} cannot read. "
            "Start the run with the launcher, or without one, as it was first started."
        )


def saved_plan(checkpoint: Path, recipe: Recipe) -> dict[str, Any] | None:
    """The plan that the checkpoint was trained with, unless the recipe now asks for another."""
    earlier = OutputFolder(checkpoint)
    if not earlier.run.exists():
        return None
    settings = earlier.read_recipe()
    if changed := sorted(key for key in PLAN_KEYS if settings.get(key) != recipe.settings.get(key)):
        say(f"Planning the step again, because {' and '.join(changed)} changed.")
        return None
    return earlier.read_run().plan


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
