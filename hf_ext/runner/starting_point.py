"""What a run takes from where it starts: an earlier run's model, an adapter's base, or a stock checkpoint's settings.

The last two count as a parent of the recipe or the flags that name that start, so only what is set there or later wins.
"""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_ext.outputs.checkpoints import Checkpoint, checkpoints_at
from hf_ext.outputs.folder import OutputFolder, run_folder
from hf_ext.outputs.owned import read_json
from hf_ext.recipe.fields import ModelArguments, Recipe
from hf_ext.recipe.load import resolve_recipe
from hf_ext.recipe.old_names import OLD_VALUES, todays_name
from hf_ext.recipe.precedence import NO_WARMUP, default_of, value_in
from hf_ext.recipe.reading import Layer, read_layers
from hf_ext.recipe.values import HUB_ID, as_written
from hf_ext.system.console import is_rank_zero, say
from hf_ext.system.errors import UserError
from hf_ext.system.moved import find_moved, weights_fingerprint

_BASE = "model_name_or_path"
_SHAPE = {"r": "lora_r", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout", "bias": "lora_bias"}
_SHAPE |= {"target_modules": "lora_target_modules", "modules_to_save": "lora_modules_to_save"}
_SHAPE |= {"use_rslora": "use_rslora", "use_dora": "use_dora"}
_SHAPE_WITHOUT_KEYS = ("peft_type", "trainable_token_indices", "layers_to_transform")
_SCHEDULE = ["learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "optim", "weight_decay"]
_SCHEDULE += ["adam_beta1", "adam_beta2", "adam_epsilon"]


def load_with_origins(argv: list[str]) -> Recipe:
    return resolve_with_origins(read_layers(argv))


def resolve_with_origins(layers: list[Layer]) -> Recipe:
    return _with_adapters_own(with_run_as_base(resolve_recipe(_with_origins(layers))))


def _with_adapters_own(recipe: Recipe) -> Recipe:
    model = recipe.model
    if not model.adapter_name_or_path:
        return recipe
    # These two stay out of the settings: run.json has the commit, and the adapter keeps its dropout unless told.
    config = adapter_config(model.adapter_name_or_path, model.cache_dir)
    revision = config.get("revision") if config.get("base_model_name_or_path") == model.model_name_or_path else None
    dropout = recipe.settings.get("lora_dropout", config.get("lora_dropout", 0.0))
    return replace(recipe, model=replace(model, model_revision=model.model_revision or revision, lora_dropout=dropout))


def adapter_config(name: str, cache_dir: str | None = None) -> dict[str, Any]:
    """Empty if there is none, which loading the adapter reports."""
    folder = Path(name)
    if not folder.is_absolute():
        from hf_ext.model.pretrained import adapter_files

        folder = adapter_files(ModelArguments(adapter_name_or_path=name, cache_dir=cache_dir))
    return read_json(folder / "adapter_config.json")


def adapter_shape(config: dict[str, Any]) -> dict[str, Any]:
    shape = {key: config[name] for name, key in _SHAPE.items() if name in config}
    targets = shape.get("lora_target_modules")
    return shape | {"lora_target_modules": sorted(targets)} if isinstance(targets, list) else shape


def stock_settings(checkpoint: Path) -> dict[str, Any]:
    """The adapter's shape, the optimizer and the schedule of a checkpoint of stock Trainer, as recipe keys."""
    import torch

    arguments = _pickled_fields(checkpoint / "training_args.bin")
    schedule = {key: getattr(arguments[key], "value", arguments[key]) for key in _SCHEDULE if key in arguments}
    if "optim" in schedule:
        schedule["optim"] = OLD_VALUES["optim"].get(schedule["optim"], schedule["optim"])
    if not schedule.get("warmup_steps") and arguments.get("warmup_ratio"):  # transformers 4
        schedule["warmup_steps"] = arguments["warmup_ratio"]
    if schedule.get("lr_scheduler_type") in NO_WARMUP:
        schedule.pop("warmup_steps", None)
    if (file := checkpoint / "scheduler.pt").exists() and (rates := torch.load(file).get("base_lrs")):
        schedule["learning_rate"] = max(rates)  # This is the one that a resumed optimizer goes on with.
    schedule["max_steps"] = read_json(Checkpoint(checkpoint).state_file).get("max_steps")
    shape = adapter_shape(read_json(checkpoint / "adapter_config.json"))
    return shape | {key: value for key, value in schedule.items() if value not in (None, {})}


def knows_parts(checkpoint: Path | None) -> bool:
    """A run goes on as it was begun, since its optimizer's state is for those weights."""
    return not checkpoint or read_json(OutputFolder(checkpoint).run).get("knows_parts", False)


def refuse_unlike_stock(checkpoint: Path, model: Any, steps: int) -> None:
    """What the settings alone do not show must be as in a checkpoint of stock Trainer too."""
    if OutputFolder(checkpoint).is_run():
        return
    if (planned := read_json(Checkpoint(checkpoint).state_file).get("max_steps", steps)) != steps:
        raise UserError(
            f"{checkpoint} is of a schedule of {planned:,} steps, and this run would have {steps:,}. "
            "Remove num_train_epochs, or start a new run from its weights."
        )
    saved = read_json(checkpoint / "adapter_config.json")
    for name in _SHAPE_WITHOUT_KEYS if saved else ():
        if (saved.get(name) or None) != (getattr(model.active_peft_config, name, None) or None):
            raise UserError(
                f"The adapter in {checkpoint} differs from the recipe's in its {name}. "
                "To go on with it as it is, name it as adapter_name_or_path too."
            )


def _with_origins(layers: list[Layer]) -> list[Layer]:
    def last(key: str) -> int:
        return max((n for n, layer in enumerate(layers) if key in map(todays_name, layer.values)), default=-1)

    def with_parent(key: str, start: str, values: dict[str, Any]) -> list[Layer]:
        level = last(key)
        if last(_BASE) < level and key == based_by and (config := adapter_config(start, value_in(layers, "cache_dir"))):
            values[_BASE] = _base_of(start, config.get("base_model_name_or_path") or "", value_in(layers, _BASE))
        new = {name: value for name, value in values.items() if last(name) < level and value != value_in(layers, name)}
        defaults = {name: default_of(name) for name in new if last(name) < 0}
        if shown := [f"{name} {value}" for name, value in new.items() if value != defaults.get(name, ...)]:
            say(f"Taken from {start}: {', '.join(shown)}.")
        return [*layers[:level], Layer(start, None, as_written(new)), *layers[level:]]

    adapter = value_in(layers, "adapter_name_or_path")
    based_by = "adapter_name_or_path" if adapter else "resume_from_checkpoint"
    if adapter:
        layers = with_parent("adapter_name_or_path", adapter, {})
    if checkpoint := _stock_checkpoint(value_in(layers, "resume_from_checkpoint")):
        values = {
            key: value for key, value in stock_settings(checkpoint).items() if not (adapter and key in _SHAPE.values())
        }
        layers = with_parent("resume_from_checkpoint", str(checkpoint), values)
    return layers


def _base_of(adapter: str, base: str, recipes_own: str | None) -> str:
    """The run that made a local adapter knows a local base by its weights, wherever they lie."""
    folder = Path(adapter)
    run = OutputFolder(folder.parent if folder.name == "final" else folder)
    record = run.read_run() if folder.is_absolute() and run.is_run() else None
    known = record.local_weights.get(_BASE) if record and (record.trained or run.path == folder) else None
    if not known and HUB_ID.fullmatch(base) and not os.path.isdir(base):
        return base
    for place in filter(None, [base and find_moved(base, run.path, known), known and recipes_own]):
        if os.path.isdir(place) and known in (None, weights_fingerprint(Path(place))):
            return os.path.abspath(place)
    lost = f"The weights that it was trained on are no longer in {base}" if base else "It does not name its base"
    raise UserError(f"{adapter}: {lost}. Name its base with --model_name_or_path.")


def _stock_checkpoint(named: str | None) -> Path | None:
    found = checkpoints_at(named) if named else []
    newest = next((checkpoint.path for checkpoint in found if checkpoint.damage(read=False) is None), None)
    return newest if newest and not OutputFolder(newest).is_run() else None


class _Inert:
    """Stands in for each class and function in a pickle, so that reading it runs nothing."""

    def __init__(self, value: Any = None, *others: Any) -> None:
        self.value = value


def _pickled_fields(file: Path) -> dict[str, Any]:
    import torch
    from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

    if not file.exists():
        return {}
    with safe_globals([(_Inert, name) for name in get_unsafe_globals_in_checkpoint(file)]):
        return vars(torch.load(file, weights_only=True))


def with_run_as_base(recipe: Recipe) -> Recipe:
    """A run's folder stands for its final/, or if that is an adapter, for a merged/ that may be yet to come."""
    run = OutputFolder(recipe.model.model_name_or_path)
    if not run.is_run() or run.is_checkpoint() or (run.path / "config.json").exists():
        return recipe
    run.require_final()
    base = str(run.merged if (run.final / "adapter_config.json").exists() else run.final)
    model = replace(recipe.model, model_name_or_path=base)
    return replace(recipe, model=model, settings=recipe.settings | {"model_name_or_path": base})


def unmerged_base(recipe: Recipe) -> OutputFolder | None:
    """The run whose merged/ is the recipe's model, if that has yet to be written."""
    base = Path(recipe.model.model_name_or_path)
    run = OutputFolder(base.parent)
    return run if base == run.merged and not base.exists() and run.is_run() else None


def merge_base(recipe: Recipe) -> None:
    """Every rank calls this, before they have met. A launcher ends the others if the first fails."""
    if (run := unmerged_base(recipe)) and is_rank_zero():
        from hf_ext.export.merge import lock_and_merge
        from hf_ext.system.ranks import alone

        say(f"Merging the adapter of {run.path}, to train on the result.")
        with alone():
            lock_and_merge(run, None)
    while unmerged_base(recipe):
        time.sleep(0.5)


def continued_run(recipe: Recipe) -> OutputFolder | None:
    """The run or checkpoint whose weights this one starts from."""
    start = Path(recipe.model.adapter_name_or_path or recipe.model.model_name_or_path)
    run = OutputFolder(run_folder(start))
    # A base may lie in the folder of a run that did not make it.
    made_it = run.is_run() and (run.path != start or run.is_checkpoint())
    return run if made_it and not recipe.model.from_scratch else None
