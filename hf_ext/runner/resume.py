"""Whether a launch may go on from what an earlier one left, and from which checkpoint."""

import json
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hf_ext.outputs.checkpoints import Checkpoint, checkpoints_at
from hf_ext.outputs.folder import OutputFolder, RunRecord
from hf_ext.outputs.owned import read_json
from hf_ext.recipe.fields import Recipe
from hf_ext.recipe.upstream import OWN_KEYS
from hf_ext.runner.starting_point import adapter_config, adapter_shape, stock_settings
from hf_ext.system.console import say
from hf_ext.system.errors import UserError

# These choose how a step is computed. A change keeps the gradient, and calls for a new plan.
PLAN_KEYS = {"max_memory_MB", "activation_checkpointing", "activation_checkpointing_kwargs", "attn_implementation"}
PLAN_KEYS |= {"torch_compile"}
# Any key that is not listed is taken to alter the training.
_HARMLESS_PREFIXES = ("logging_", "log_", "save_", "hub_", "wandb_", "trackio_", "ddp_", "torch_compile", "merge")
_HARMLESS = PLAN_KEYS | {
    *["description", "report_to", "run_name", "project", "disable_tqdm", "push_to_hub", "resume_from_checkpoint"],
    *["cache_dir", "dataset_num_proc", "trust_remote_code", "per_device_eval_batch_size", "skip_memory_metrics"],
    *["include_num_input_tokens_seen", "torch_empty_cache_steps", "use_cpu", "debug"],
}
_EVALUATION_TIMES = {"eval_strategy", "eval_steps", "eval_delay", "eval_on_start"}
# What these name is compared by its content, so its path may change.
_IN_THE_EXAMPLES = {"dataset", "eval_dataset", "tokenizer_name_or_path", "chat_template"}
_LENGTH = {"max_steps", "num_train_epochs"}
_CONFIGS = {"model_name_or_path": "config.json", "adapter_name_or_path": "adapter_config.json"}
_ENGINES = {"deepspeed", "fsdp_config"}
_NO_PART_OF_A_MODEL = {"_name_or_path", "base_model_name_or_path", "transformers_version", "peft_version"}


def other_settings(saved: dict[str, Any], recipe: Recipe) -> list[str]:
    """The keys that would alter the training, each with both values. Those that go by content are not among them."""
    now = recipe.settings
    # A record from before a key existed means that key's default. An adapter's own dropout is no default.
    newer = (now.keys() & OWN_KEYS.keys()) - {"lora_dropout"}
    saved = {key: now[key] for key in newer if now[key] == OWN_KEYS[key].default} | saved
    harmless = _HARMLESS | _IN_THE_EXAMPLES | (_ENGINES & saved.keys() & now.keys())
    harmless |= {key for key in _CONFIGS if key in saved and os.path.isdir(now.get(key, ""))}
    if not recipe.steered_by_evaluation:
        harmless |= _EVALUATION_TIMES
    if {saved.get("objective"), now.get("objective")} <= {None, "sft"}:  # Then it only chooses among the rows.
        harmless.add("objective")
    if not (recipe.steered_by_score or recipe.objective.samples):
        harmless.add("scorer")
    if recipe.run.examples_per_step:
        harmless.add("per_device_train_batch_size")
    keys = {key for key in (saved.keys() | now.keys()) - harmless if not key.startswith(_HARMLESS_PREFIXES)}
    found, length = _changes(saved, now, keys - _LENGTH), _changes(saved, now, _LENGTH)
    if recipe.run.extend or not length:
        return found
    shorter = any(now[key] < saved[key] for key in _LENGTH & now.keys() & saved.keys())
    return found + length if found or shorter else [f"{' and '.join(length)}; to train it longer, pass --extend"]


def contents(recipe: Recipe) -> dict[str, Any]:
    """For run.json: what bears on training in the config files that the recipe names."""
    found: dict[str, Any] = {}
    for key, name in _CONFIGS.items():
        if key in recipe.settings and (config := read_json(Path(getattr(recipe.model, key), name))):
            # PEFT writes its sets in any order.
            plain = {k: sorted(v) if k == "target_modules" and isinstance(v, list) else v for k, v in config.items()}
            found[key] = {k: v for k, v in plain.items() if k not in _NO_PART_OF_A_MODEL}
    return found | {key: _engine_settings(key, recipe.training[key]) for key in _ENGINES & recipe.training.keys()}


@dataclass(frozen=True)
class Attempt:
    """What a launch sets out to train, to be held against what earlier ones have left."""

    recipe: Recipe
    record: RunRecord  # as if this launch were the first
    rows: Any = None  # PreparedData.train, which a stream needs

    def differences(self, earlier: OutputFolder) -> list[str]:
        """What keeps it from being the run in `earlier`: a run's folder or a checkpoint."""
        recipe, record, saved, settings = self.recipe, self.record, earlier.read_run(), earlier.read_recipe()
        found = other_settings(settings, recipe)
        if not saved.has_data(record.data_fingerprint, record.data):
            found += _changes(settings, recipe.settings, {"tokenizer_name_or_path", "chat_template"})
            found.append(f"the data has changed ({', '.join(source.path for source in recipe.data.sources)})")
        if not found and self.added_steps(earlier) < 0:
            found.append(
                f"{' and '.join(_changes(settings, recipe.settings, _LENGTH))}, and extend only lengthens a run"
            )
        for key in sorted(_CONFIGS.keys() | _ENGINES) if not found else ():
            found += self._other_content(key, saved, settings)
        if not found and (before := saved.hardware["processes"]) != record.hardware["processes"]:
            if not recipe.run.examples_per_step or recipe.run.scale_lr_by_processes:
                found.append(f"the number of processes was {before}, and its step size or rate depends on it")
            elif "deepspeed" in recipe.training and not saved.trained:
                found.append(f"DeepSpeed split its checkpoints over {before} processes")
        if not found and recipe.data.streaming and saved.data.get("stream_stamp") != record.data.get("stream_stamp"):
            from hf_ext.runner.replay import changed_stream  # It needs `datasets`, which takes seconds to import.

            found += changed_stream(earlier, self.rows, recipe.data_seed)
        return found

    def added_steps(self, earlier: OutputFolder) -> int:
        """By how many steps this launch is longer than the run in `earlier`, whose other settings are the same."""
        if not self.recipe.run.extend:
            return 0
        saved = earlier.read_run()
        epoch = saved.data["examples"] / (saved.examples_per_step or 1)
        epoch = math.floor(epoch) if self.recipe.training.get("dataloader_drop_last") else math.ceil(epoch)
        epoch *= self.recipe.settings.get("num_iterations", 1)
        before, now = (
            settings.get("max_steps") or math.ceil(settings["num_train_epochs"] * epoch)
            for settings in (earlier.read_recipe(), self.recipe.settings)
        )
        return now - before

    def _other_content(self, key: str, saved: RunRecord, settings: dict[str, Any]) -> list[str]:
        renamed = _changes(settings, self.recipe.settings, [key])
        weights, before = saved.local_weights.get(key), saved.contents.get(key)
        if weights and weights != self.record.local_weights.get(key):
            return renamed or [f"the weights in {self.recipe.settings[key]} have changed"]
        if before is None and renamed and key in _ENGINES:  # Not recorded, but the file may still be there.
            with suppress(UserError):
                before = _engine_settings(key, settings[key])
        if before is None:
            return [] if weights or key in _ENGINES else renamed
        now = self.record.contents.get(key, {})
        return [f"in the {key}, {change}" for change in _changes(before, now, before.keys() | now.keys())]


def with_plan_of(earlier: OutputFolder, record: RunRecord, recipe: Recipe) -> RunRecord:
    """`record` with the plan that `earlier` holds, and the hardware that it was made for."""
    saved, settings = earlier.read_run(), earlier.read_recipe()
    changed = sorted(key for key in PLAN_KEYS if settings.get(key) != recipe.settings.get(key))
    return replace(record, plan=plan_unless(saved.plan, changed), hardware=saved.hardware | record.hardware)


def plan_unless(plan: dict[str, Any] | None, changed: list[str]) -> dict[str, Any] | None:
    if plan and changed:
        say(f"Planning the step again, because {' and '.join(changed)} changed.")
    return None if changed else plan


def _engine_settings(key: str, value: Any) -> dict[str, Any]:
    from hf_ext.engines.configs import lasting_settings, read_object

    return lasting_settings(value) if key == "deepspeed" else read_object(key, value)


def _changes(before: dict[str, Any], now: dict[str, Any], keys: Iterable[str]) -> list[str]:
    now = json.loads(json.dumps(now, default=str))
    changed = sorted(key for key in keys if before.get(key) != now.get(key))
    return [f"{key} was {_shown(before.get(key))} and is now {_shown(now.get(key))}" for key in changed]


def refusal(place: Path, found: list[str], ways_out: str) -> UserError:
    listed = "".join(f"\n  - {difference}" for difference in found)
    return UserError(f"{place} holds a different run:{listed}\nUndo that to go on with it, or {ways_out}.")


def newest_whole(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    for checkpoint in checkpoints:
        if (damage := checkpoint.damage()) is None:
            return checkpoint
        say(f"Passing over {checkpoint.path}: {damage}.")
    return None


def named_checkpoint(attempt: Attempt, path: str) -> Checkpoint:
    """What `resume_from_checkpoint` names: a checkpoint, or the newest whole one in a folder. It is only read."""
    checkpoint = newest_whole(checkpoints_at(path)) if os.path.isdir(path) else None
    if checkpoint is None:
        raise UserError(f"resume_from_checkpoint: {path} holds no whole checkpoint. Name another, or remove the key.")
    origin = OutputFolder(checkpoint.path)
    found = attempt.differences(origin) if origin.is_run() else _differences_from_stock(origin.path, attempt.recipe)
    if found:
        key = "adapter_name_or_path" if (origin.path / "adapter_config.json").exists() else "model_name_or_path"
        raise refusal(origin.path, found, f"start a new run from its weights with {key}")
    if not origin.is_run():
        say(f"{origin.path} is not from a recipe, so its data and their order cannot be checked.")
    return checkpoint


def _differences_from_stock(checkpoint: Path, recipe: Recipe) -> list[str]:
    """Its settings have been adopted, except where the user has set others beside `resume_from_checkpoint`."""
    saved, now = stock_settings(checkpoint), recipe.settings
    if (checkpoint / "adapter_config.json").exists() == (recipe.model.finetune_type == "full"):
        return [
            f"it {'holds' if 'lora_r' in saved else 'is not'} an adapter, and finetune_type is {now['finetune_type']}"
        ]
    if recipe.model.adapter_name_or_path:
        now = now | adapter_shape(adapter_config(recipe.model.adapter_name_or_path))
    if isinstance(now.get("lora_target_modules"), list):
        now = now | {"lora_target_modules": sorted(now["lora_target_modules"])}
    return _changes(saved, now, (saved.keys() & now.keys()) - {"model_name_or_path", "lora_dropout"})


def refuse_stray_weights(checkpoint: Checkpoint) -> None:
    """Trainer loads the first of these files that it finds, in place of an adapter or of shards."""
    found = [name for name in ("model.safetensors", "pytorch_model.bin") if (checkpoint.path / name).exists()]
    listed = checkpoint.manifest.get("files")
    if found and listed and found[0] not in listed and checkpoint.engine != "DeepSpeed":
        raise UserError(
            f"{checkpoint.path} holds a {found[0]} that the run did not write, and that would be loaded in place of "
            "its weights. Move it elsewhere."
        )


def refuse_other_engine(checkpoint: Path, name: str) -> None:
    """Upstream would go on with a new optimizer and schedule, and say nothing. `name` is `engine_name`'s."""
    saved = Checkpoint(checkpoint).engine
    engine = next((kind for kind in ("DeepSpeed", "FSDP") if name.startswith(kind)), "Trainer")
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
    # `differences` cannot see this where the record lacks `contents` and the DeepSpeed file was edited in place.
    stage = read_json(OutputFolder(checkpoint).run).get("hardware", {}).get("engine", name)
    if engine == "DeepSpeed" and stage != name:
        raise UserError(f"{checkpoint} was written under {stage}, which {name} cannot read. Undo that change.")


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
