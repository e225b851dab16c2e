"""From layers of settings to a checked Recipe."""

import re
from dataclasses import replace
from typing import Any

from hf_ext.recipe.fields import Recipe
from hf_ext.recipe.objectives import objective_named
from hf_ext.recipe.old_names import todays_name
from hf_ext.recipe.peers import advice, peer_of
from hf_ext.recipe.precedence import NEEDS, RIVALS, Overlaid, default_of, is_on, overlay
from hf_ext.recipe.reading import Layer, read_layers
from hf_ext.recipe.rules import problems, steering_keys
from hf_ext.recipe.upstream import DEFAULTS, FIXED, GROUPS, OWN_KEYS, RECORDED, all_keys
from hf_ext.recipe.values import as_written, variables_in
from hf_ext.system.console import say
from hf_ext.system.errors import UserError

_NOT_RECORDED = ("hub_token", "output_dir", "overwrite_output_dir", "extend")
_FIXED_KEYS = {name for keys in FIXED.values() for name in keys}


def load_recipe(argv: list[str]) -> Recipe:
    """Read `RECIPE [--key value ...]`. Raises UserError for a bad recipe, before any model or data is touched."""
    return resolve_recipe(read_layers(argv))


def resolve_recipe(layers: list[Layer]) -> Recipe:
    """From layers in rising precedence, whether they were read from files and flags or given in Python."""
    file = next((layer for layer in reversed(layers) if layer.path), layers[-1])
    if sum(bool(layer.path) for layer in layers) == 1 and (peer := peer_of(file)):  # No peer has `extends`.
        raise UserError(advice(peer, file, lambda values: _checked([replace(file, values=values)], file).mistakes))
    found = _checked(layers, file)
    if found.mistakes:
        raise UserError("\n".join(dict.fromkeys(message for _, message in found.mistakes)))
    for note in found.notes:
        say(note)
    given = found.values
    values = {**_defaults(given), **given}
    if given.keys() & {"hub_model_id", "hub_merged_model_id"} and not values["push_to_hub"]:
        say("push_to_hub is off, so this run uploads nothing. `hf-ext push` can do that afterwards.")
    if values.get("lora_dropout") and objective_named(values.get("objective")).ranks:
        say(f"lora_dropout {values['lora_dropout']:g} is switched off, as is all dropout under {values['objective']}.")

    from transformers import HfArgumentParser

    values = {name: values[name] for name in all_keys() if name in values and name not in _FIXED_KEYS}
    model, data, _, run = HfArgumentParser(GROUPS.values()).parse_dict(values, allow_extra_keys=True)
    training = {name: value for name, value in values.items() if name not in OWN_KEYS}
    training |= {"logging_nan_inf_filter": False, "save_total_limit": values["save_total_limit"] or None}
    settings = as_written({name: value for name, value in values.items() if name not in _NOT_RECORDED})
    written = {todays_name(name): value for layer in layers for name, value in layer.values.items()}
    return Recipe(
        name=file.path.stem if file.path else "run",
        model=model,
        data=data,
        run=run,
        training=training,
        settings=settings,
        unexpanded={name: value for name, value in written.items() if name in settings and variables_in({name: value})},
        files=tuple(layer.path for layer in layers if layer.path),
    )


def _checked(layers: list[Layer], file: Layer) -> Overlaid:
    found = overlay(layers)
    given, origins = found.values, found.origins
    if {"max_steps", "num_train_epochs"} <= given.keys():
        # Scripts commonly hold both, and upstream's rule for that is well known.
        found.notes.append(
            f"{origins['max_steps']}: max_steps {given['max_steps']} takes the place of num_train_epochs."
        )
        del given["num_train_epochs"]
    # A key with a mistake counts as unset here, and what follows from that is no second mistake.
    unknown = {name for name, _ in found.mistakes} - given.keys()
    for name, message in problems({**_defaults(given), **given}):
        if unknown.isdisjoint([name, *re.findall(r"\w+_\w+", message)]):
            found.mistakes.append((name, f"{origins.get(name, file.where)}: {message}"))
    return found


def changed_settings(recipe: Recipe) -> dict[str, Any]:
    """The settings that differ from the runner's defaults."""
    defaults = _defaults(recipe.settings)
    return {name: value for name, value in recipe.settings.items() if value != defaults.get(name)}


def _defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The default of each key that is in use and is not chosen for the machine."""
    defaults = {name: default_of(name) for name in (*OWN_KEYS, *RECORDED, *DEFAULTS)}
    objective = objective_named(given.get("objective"))
    defaults |= objective.keys | objective.training
    defaults["learning_rate"] = objective.learning_rates[given.get("finetune_type") != "full"]
    if objective.samples:
        defaults["per_device_train_batch_size"] = given.get("num_generations", defaults["num_generations"])
        if steering_keys(given):  # Its loss is about 0 whatever it learns.
            defaults["metric_for_best_model"] = "score"
    if "early_stopping_patience" in given and "eval_strategy" not in given:
        defaults["eval_steps"] = 0.05
    if "eval_steps" in given or "eval_steps" in defaults:
        defaults["eval_strategy"] = "steps"
    values = {**defaults, **given}
    idle = {second for first, second in RIVALS if is_on(given.get(first))}
    idle |= {name for need in NEEDS if not need.holds(values.get(need.on, default_of(need.on))) for name in need.keys}
    if "examples_per_step" in given:
        idle.add("per_device_train_batch_size")
    return {name: value for name, value in defaults.items() if value is not None and name not in idle}
