"""Lay the layers over one another, dropping the inherited keys that an override leaves without a meaning."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from hf_ext.recipe.keys import did_you_mean, shown
from hf_ext.recipe.old_names import OLD_NAMES, todays_name, translate
from hf_ext.recipe.reading import Layer
from hf_ext.recipe.upstream import all_keys
from hf_ext.recipe.values import MissingVariable, resolve, with_variables
from hf_ext.system.console import say
from hf_ext.system.errors import UserError

# A new value on the left drops the inherited keys on the right.
TIED = {
    "model_name_or_path": ("model_revision", "tokenizer_name_or_path", "adapter_name_or_path", "trust_remote_code"),
    "dataset": ("dataset_format", "columns", "prompt_template", "answer_template", "eval_dataset"),
    "lr_scheduler_type": ("lr_scheduler_kwargs",),
    "optim": ("optim_args", "optim_target_modules"),
}
# Each of a pair replaces the other.
RIVALS = [
    ("eval_dataset", "eval_size"),
    ("examples_per_step", "gradient_accumulation_steps"),
    ("max_steps", "num_train_epochs"),
    ("bf16", "fp16"),
    ("deepspeed", "fsdp"),
]


@dataclass(frozen=True)
class Need:
    """Keys that do something only while another key's value passes a test."""

    keys: tuple[str, ...]
    on: str
    holds: Callable[[Any], Any]
    wanted: str
    overriding: tuple[str, ...] = ()  # the keys that still count when they are set with or after that one


_SHAPE = ("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_modules_to_save", "lora_bias")
_SHAPE_KEYS = (*_SHAPE, "use_rslora", "use_dora")
NO_WARMUP = ("constant", "reduce_lr_on_plateau", "greedy")
NEEDS = [
    Need((*_SHAPE_KEYS, "adapter_name_or_path", "merge"), "finetune_type", lambda v: v != "full", "lora or qlora"),
    Need(("bits", "quant_type", "double_quant", "merge_base"), "finetune_type", lambda v: v == "qlora", "qlora"),
    Need(("quant_type", "double_quant"), "bits", lambda v: v == 4, "4"),
    Need(
        _SHAPE_KEYS,
        "adapter_name_or_path",
        lambda v: not v,
        "unset, since an adapter keeps its own shape",
        ("lora_dropout",),
    ),
    Need(("hub_merged_model_id",), "merge", bool, "true"),
    Need(("wandb_project", "wandb_entity"), "report_to", lambda v: "wandb" in v, "wandb"),
    Need(("fsdp_config",), "fsdp", bool, "true"),
    Need(("liger_kernel_config",), "use_liger_kernel", bool, "true"),
    Need(("activation_checkpointing_kwargs",), "activation_checkpointing", bool, "true"),
    Need(
        ("warmup_steps",),
        "lr_scheduler_type",
        lambda v: v not in NO_WARMUP,
        "one that warms up, such as constant_with_warmup",
    ),
    Need(("eval_steps",), "eval_strategy", lambda v: v in (None, "steps"), "steps"),
    Need(("early_stopping_patience", "eval_delay"), "eval_strategy", lambda v: v != "no", "steps or epoch"),
    Need(("eval_steps", "eval_subset"), "eval_size", lambda v: v != 0, "above 0"),
    Need(("save_steps",), "save_strategy", lambda v: v == "steps", "steps"),
    Need(("logging_steps",), "logging_strategy", lambda v: v == "steps", "steps"),
]
# Without push_to_hub these wait for `hf-ext push`, so their variables need not be set.
_FOR_PUSHING = ("hub_model_id", "hub_merged_model_id", "hub_token")


@dataclass(frozen=True)
class _Setting:
    name: str
    written: Any
    layer: Layer
    level: int

    def value(self) -> Any:
        """Resolved late, so that a variable or a file is needed only by a key that stays in use."""
        return resolve(all_keys()[self.name], self.written, self.layer.where, self.layer.folder)

    def value_or_text(self) -> Any:
        try:
            return self.value()
        except UserError:
            return self.written

    @property
    def label(self) -> str:
        what = f"a new {self.name}" if self.name in TIED else f"{self.name} {shown(self.value_or_text())}"
        return f"{self.layer.where}: {what}"


def overlay(layers: list[Layer]) -> tuple[dict[str, Any], dict[str, str]]:
    """The value of each key that is set, and where it was set."""
    settings: dict[str, _Setting] = {}
    dropped_by: dict[str, _Setting] = {}

    def drop(names: list[str], cause: _Setting | None) -> None:
        for name in names:
            if settings.pop(name).value_or_text() and cause:
                dropped_by[name] = cause

    for level, layer in enumerate(layers):
        own = {name: _Setting(name, value, layer, level) for name, value in _in_todays_names(layer).items()}
        for setting in own.values():
            drop([name for name in _displaced(setting, settings) if name not in own], setting)
        settings |= own
    if "from_scratch" in settings and settings["from_scratch"].value():
        settings.setdefault("finetune_type", replace(settings["from_scratch"], name="finetune_type", written="full"))
    for need in NEEDS:
        cause = settings.get(need.on) or dropped_by.get(need.on)
        drop(_idle(need, settings, cause), cause)
    for label in dict.fromkeys(cause.label for cause in dropped_by.values()):
        names = [name for name, cause in dropped_by.items() if cause.label == label]
        say(f"{label} drops the inherited {', '.join(names)}.")
    values = _resolved(settings)
    return values, {name: with_variables(settings[name].layer.where, {name: settings[name].written}) for name in values}


def value_in(layers: list[Layer], name: str) -> Any:
    """What the last layer that sets a key sets it to. None if that is no valid value, which `overlay` reports."""
    for layer in reversed(layers):
        for written_as, written in layer.values.items():
            if todays_name(written_as) == name:
                try:
                    return _Setting(name, written, layer, 0).value()
                except UserError:
                    return None
    return None


def _resolved(settings: dict[str, _Setting]) -> dict[str, Any]:
    pushing = "push_to_hub" in settings and settings["push_to_hub"].value()
    values = {}
    for name, setting in settings.items():
        try:
            values[name] = setting.value()
        except MissingVariable:
            if pushing or name not in _FOR_PUSHING:
                raise
    return {name: value for name, value in values.items() if value is not None}


def _in_todays_names(layer: Layer) -> dict[str, Any]:
    known = all_keys()
    values = {}
    for name, value in layer.values.items():
        stem = name.removeprefix("no_")
        if layer.path is None and value is True and name not in OLD_NAMES and stem != name:
            name, value = stem, False
        if name not in known and name not in OLD_NAMES:
            advice = did_you_mean(name, [*known, "extends", "description"]) or " `hf-ext run --help` lists the keys."
            raise UserError(f'{layer.where}: unknown key "{name}".{advice}')
        values[name] = value
    return translate(values, layer.where)


def _displaced(new: _Setting, inherited: dict[str, _Setting]) -> list[str]:
    names: list[str] = []
    if new.name in TIED and new.name in inherited and inherited[new.name].value_or_text() != new.value_or_text():
        names += TIED[new.name]
    for pair in RIVALS:
        if new.name in pair and is_on(new.value_or_text()):
            names += [name for name in pair if name != new.name]
    return [name for name in names if name in inherited]


def is_on(value: Any) -> bool:
    """Unlike truth, this holds for 0: eval_size 0 is a choice."""
    return value is not None and value is not False


def _idle(need: Need, settings: dict[str, _Setting], cause: _Setting | None) -> list[str]:
    """The inherited keys that the need leaves idle. One that was set with or after the cause is a mistake."""
    value = settings[need.on].value() if need.on in settings else None
    if need.holds(default_of(need.on) if value is None else value):
        return []
    idle = [settings[name] for name in need.keys if name in settings]
    idle = [each for each in idle if each.name not in need.overriding or (cause and cause.level > each.level)]
    for setting in idle:
        if setting.value_or_text() and not (cause and cause.level > setting.level):
            raise UserError(
                f"{setting.layer.where}: {setting.name} does nothing unless {need.on} is {need.wanted}. "
                f"Remove it, or change {need.on}."
            )
    return [setting.name for setting in idle]


def default_of(name: str) -> Any:
    # An unset eval_strategy follows from eval_steps and early_stopping_patience.
    return None if name == "eval_strategy" else all_keys()[name].default
