"""Refuse settings that are valid one by one and cannot work together."""

import re
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from hf_ext.recipe.keys import Problem, did_you_mean, shown
from hf_ext.recipe.objectives import SFT, objective_named
from hf_ext.recipe.precedence import RIVALS, is_on
from hf_ext.recipe.upstream import FIXED

_OPTIMIZER_PACKAGES = {
    "adamw_torch_4bit": "torchao",
    "adamw_torch_8bit": "torchao",
    "apollo": "apollo_torch",
    "galore": "galore_torch",
    "grokadamw": "grokadamw",
    "schedule_free": "schedulefree",
    "stable_adamw": "optimi",
}
_SCHEDULES_WITH_ARGUMENTS = ("cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay")


def problems(values: dict[str, Any]) -> Iterator[Problem]:
    """`values` holds the keys that were set and the runner's defaults."""
    for check in (_keys, _model, _objective, _steps, _evaluation, _schedule, _outputs):
        yield from check(values)


def _keys(values: dict[str, Any]) -> Iterator[Problem]:
    for name, what in (("model_name_or_path", "a Hub id or a folder"), ("dataset", "a file, folder, glob or Hub id")):
        if not values.get(name):
            yield name, f"{name} is not set. Give it {what}, or start from a recipe that `hf-ext recipes` lists."
    for reason, fixed in FIXED.items():
        for name, accepted in fixed.items():
            if name in values and values[name] not in accepted:
                yield name, f"{name} cannot be {shown(values[name])}: {reason}. Remove it."
    for first, second in RIVALS:
        if is_on(values.get(first)) and is_on(values.get(second)):
            yield first, f"{first} and {second} replace each other. Keep one."


def _model(values: dict[str, Any]) -> Iterator[Problem]:
    if values["from_scratch"] and values["finetune_type"] != "full":
        yield "from_scratch", "from_scratch leaves nothing for an adapter to build on. Set finetune_type to full."
    targets = values.get("lora_target_modules")
    if targets == []:
        yield "lora_target_modules", "lora_target_modules is empty. Name some layers, or write all-linear."
    if isinstance(targets, str):
        try:
            re.compile(targets)
        except re.error as error:
            yield "lora_target_modules", f"lora_target_modules is no regular expression: {error}. Write a list."
    for prefix, package in _OPTIMIZER_PACKAGES.items():
        if values["optim"].startswith(prefix) and not find_spec(package):
            yield "optim", f"optim {values['optim']} needs the module {package}. Install it, or choose another."
    if values.get("use_liger_kernel") and not find_spec("liger_kernel"):
        yield "use_liger_kernel", "use_liger_kernel needs liger-kernel. Install it, or remove the key."


def _objective(values: dict[str, Any]) -> Iterator[Problem]:
    name = values.get("objective")
    if (objective := objective_named(name)) is SFT:
        return
    for key in filter(values.get, ("streaming", "from_scratch")):
        yield key, f"{key} works only with objective sft. Remove it."
    losses = [values["loss_type"]] if isinstance(values["loss_type"], str) else values["loss_type"]
    for loss in (loss for loss in losses if loss not in objective.loss_types):
        advice = did_you_mean(loss, objective.loss_types) or f" It has {', '.join(objective.loss_types)}."
        yield "loss_type", f'{name} has no loss_type "{loss}".{advice}'
    if not losses or (losses[1:] and "loss_weights" not in objective.keys):
        yield "loss_type", f"loss_type lists {len(losses)} losses. Give {name} one."
    if len(values.get("loss_weights", losses)) != len(losses):
        yield "loss_weights", f"loss_weights needs one number for each loss_type, of which there are {len(losses)}."
    if "exo_pair" in losses and not values.get("label_smoothing"):
        yield "loss_type", "the loss exo_pair needs label_smoothing above 0. Set it, to 0.001 for example."
    if objective.ranks and not values["beta"]:
        yield "beta", f"{name} learns nothing with beta 0. Raise it, or remove it."
    if objective.example == "marked answer" and values.get("train_sampling_strategy") == "group_by_length":
        yield "train_sampling_strategy", "kto shuffles its rows once, and cannot group them by length. Remove the key."
    if objective.samples and values.get("metric_for_best_model", "").endswith("loss"):
        yield "metric_for_best_model", "grpo's loss is about 0 whatever it learns. Set metric_for_best_model to score."


def _steps(values: dict[str, Any]) -> Iterator[Problem]:
    for name in ("eval_size", "warmup_steps", "logging_steps", "eval_steps", "save_steps"):
        if values.get(name, 0) > 1 and values[name] % 1:
            yield name, f"{name} is {values[name]}, but must be a fraction below 1 or a whole number."
    if values["streaming"] and "max_steps" not in values:
        yield "streaming", "a stream has no known length. Set max_steps."


def steering_keys(values: dict[str, Any]) -> list[str]:
    """Those that act on the evaluations during training."""
    uses = {
        "early_stopping_patience": "early_stopping_patience" in values,
        "load_best_model_at_end": values.get("load_best_model_at_end"),
        "save_strategy": values.get("save_strategy") == "best",
        "metric_for_best_model": values.get("metric_for_best_model") in ("score", "eval_score"),
        "lr_scheduler_type": values.get("lr_scheduler_type") in ("reduce_lr_on_plateau", "greedy"),
    }
    return [name for name in uses if uses[name]]


def _evaluation(values: dict[str, Any]) -> Iterator[Problem]:
    strategy, saving = values.get("eval_strategy", "no"), values.get("save_strategy", "steps")
    for name in (steering := steering_keys(values)):
        if values.get("eval_size") == 0:
            yield name, f"{name} {shown(values[name])} needs held-out data. Raise eval_size, or set eval_dataset."
        if strategy == "no":
            yield name, f"{name} {shown(values[name])} needs evaluation during training. Set eval_steps."
    if values.get("load_best_model_at_end") and saving != "best":
        saves, evaluations = values.get("save_steps", 500), values.get("eval_steps", values.get("logging_steps", 1))
        in_step = (saves < 1) == (evaluations < 1) and round(saves / evaluations, 6) % 1 == 0
        if saving != strategy or (strategy == "steps" and not in_step):
            yield (
                "load_best_model_at_end",
                "load_best_model_at_end needs an evaluation at every save. Make save_strategy equal eval_strategy, "
                "and save_steps a multiple of eval_steps.",
            )
    if not ("metric_for_best_model" in steering or values.get("metric_for_best_model", "loss").endswith("loss")):
        yield "metric_for_best_model", "evaluation computes losses and a score. Set it to eval_loss or score."


def _schedule(values: dict[str, Any]) -> Iterator[Problem]:
    if values.get("min_lr", 0) > values["learning_rate"]:
        yield "min_lr", f"min_lr {values['min_lr']} is above learning_rate {values['learning_rate']}. Lower min_lr."
    name, arguments = values["lr_scheduler_type"], values.get("lr_scheduler_kwargs")
    if arguments and name.startswith("constant"):
        yield "lr_scheduler_kwargs", f"the {name} schedule takes no lr_scheduler_kwargs. Remove them."
    if arguments or name in _SCHEDULES_WITH_ARGUMENTS:
        import torch
        from transformers import get_scheduler

        optimizer = torch.optim.SGD([torch.zeros(1)], lr=values["learning_rate"] or 1)
        try:
            get_scheduler(name, optimizer, 0, 10**9, arguments)
        except (TypeError, ValueError) as error:
            yield "lr_scheduler_type", f"the {name} schedule refuses lr_scheduler_kwargs {shown(arguments)}: {error}"


def _outputs(values: dict[str, Any]) -> Iterator[Problem]:
    if values["push_to_hub"] and not values.keys() & {"hub_model_id", "hub_merged_model_id"}:
        yield "push_to_hub", "push_to_hub needs a repo. Set hub_model_id, such as me/my-model."
    if "hub_model_id" in values and values["hub_model_id"] == values.get("hub_merged_model_id"):
        yield "hub_merged_model_id", "hub_merged_model_id is also hub_model_id. Give the merged model its own repo."
    for name in set(values["report_to"]) - {"tensorboard", "wandb", "all"}:
        from transformers.integrations import INTEGRATION_TO_CALLBACK as known

        if name not in known:
            advice = did_you_mean(name, known) or f" Known: {', '.join(known)}."
            yield "report_to", f'report_to names "{name}", which Trainer does not know.{advice}'
    if "wandb" in values["report_to"] and not find_spec("wandb"):
        yield (
            "report_to",
            "report_to wandb needs the extra: pip install 'hf_ext[wandb]'. Or pass --report_to tensorboard.",
        )
