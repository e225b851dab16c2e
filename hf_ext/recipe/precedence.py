"""Lay the layers over one another, dropping the inherited keys that an override leaves without a meaning."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from hf_ext.recipe.keys import Problem, did_you_mean, meant, shown
from hf_ext.recipe.objectives import OBJECTIVES
from hf_ext.recipe.old_names import OLD_NAMES, todays_name, translate
from hf_ext.recipe.peer_keys import RENAMED, peer_hint
from hf_ext.recipe.reading import Layer
from hf_ext.recipe.upstream import all_keys
from hf_ext.recipe.values import MissingVariable, resolve, with_variables
from hf_ext.system.errors import UserError

# A new value on the left drops the inherited keys on the right.
TIED = {
    "model_name_or_path": ("model_revision", "tokenizer_name_or_path", "adapter_name_or_path", "trust_remote_code"),
    "dataset": ("dataset_format", "columns", "prompt_template", "answer_template", "eval_dataset"),
    "objective": ("beta", "loss_type", "loss_weights"),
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
_SHAPE_KEYS = (*_SHAPE, "lora_expert_r", "use_rslora", "use_dora")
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
    Need(("train_on", "neftune_noise_alpha", "label_smoothing_factor"), "objective", [None, "sft"].__contains__, "sft"),
]
for _key in dict.fromkeys(key for objective in OBJECTIVES.values() for key in objective.keys):
    _takers = [name for name, objective in OBJECTIVES.items() if _key in objective.keys]
    NEEDS.append(Need((_key,), "objective", _takers.__contains__, " or ".join(_takers)))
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

    def mistakes(self) -> Iterator[UserError]:
        """Each source of a list may have its own."""
        is_list = self.name in ("dataset", "eval_dataset") and isinstance(self.written, list)
        for written in [[entry] for entry in self.written] if is_list else [self.written]:
            try:
                replace(self, written=written).value()
            except UserError as error:
                yield error

    @property
    def label(self) -> str:
        what = f"a new {self.name}" if self.name in TIED else f"{self.name} {shown(self.value_or_text())}"
        return f"{self.layer.where}: {what}"


@dataclass
class Overlaid:
    values: dict[str, Any] = field(default_factory=dict)  # of each key that is set to something valid
    origins: dict[str, str] = field(default_factory=dict)  # where each was set
    mistakes: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the user, if there are no mistakes


def overlay(layers: list[Layer]) -> Overlaid:
    found = Overlaid()
    settings: dict[str, _Setting] = {}
    dropped_by: dict[str, _Setting] = {}

    def drop(names: list[str], cause: _Setting | None) -> None:
        for name in names:
            if settings.pop(name).value_or_text() and cause:
                dropped_by[name] = cause

    for level, layer in enumerate(layers):
        own = {name: _Setting(name, value, layer, level) for name, value in _in_todays_names(layer, found).items()}
        for setting in own.values():
            drop([name for name in _displaced(setting, settings) if name not in own], setting)
        settings |= own
    if "from_scratch" in settings and settings["from_scratch"].value_or_text() is True:
        settings.setdefault("finetune_type", replace(settings["from_scratch"], name="finetune_type", written="full"))
    # What a key with a mistake in it was meant to be is unknown, so nothing follows from it.
    unknown = {name for name, _ in found.mistakes}
    unknown |= {need.on for need in NEEDS if need.on in settings and any(settings[need.on].mistakes())}
    for need in (need for need in NEEDS if need.on not in unknown):
        cause = settings.get(need.on) or dropped_by.get(need.on)
        idle = _idle(need, settings, cause)
        # One that was set with or after the cause is a mistake. An inherited one is dropped.
        wrong = [each for each in idle if each.value_or_text() and not (cause and cause.level > each.level)]
        fix = f"does nothing unless {need.on} is {need.wanted}. Remove it, or change {need.on}."
        found.mistakes += [(each.name, f"{each.layer.where}: {each.name} {fix}") for each in wrong]
        drop([each.name for each in idle], cause)
    for label in dict.fromkeys(cause.label for cause in dropped_by.values()):
        names = [name for name, cause in dropped_by.items() if cause.label == label]
        found.notes.append(f"{label} drops the inherited {', '.join(names)}.")
    pushing = "push_to_hub" in settings and settings["push_to_hub"].value_or_text() is True
    for name, setting in settings.items():
        waits = MissingVariable if name in _FOR_PUSHING and not pushing else ()
        errors = list(setting.mistakes())
        found.mistakes += [(name, str(error)) for error in errors if not isinstance(error, waits)]
        if not errors and (value := setting.value()) is not None:
            found.values[name] = value
            found.origins[name] = with_variables(setting.layer.where, {name: setting.written})
    return found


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


def _in_todays_names(layer: Layer, found: Overlaid) -> dict[str, Any]:
    known = all_keys()
    values = {}
    for name, value in layer.values.items():
        stem = name.removeprefix("no_")
        if layer.path is None and value is True and name not in OLD_NAMES and stem != name:
            name, value = stem, False
        if name in known or name in OLD_NAMES:
            values[name] = value
            continue
        names = [*known, "extends", "description"]
        advice = peer_hint(name) or did_you_mean(name, names) or " `hf-ext run --help` lists the keys."
        blamed = RENAMED.get(name) or meant(name, names) or name
        found.mistakes.append((blamed, f'{layer.where}: unknown key "{name}".{advice}'))
    return translate(values, layer.where, found.mistakes, found.notes)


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


def _idle(need: Need, settings: dict[str, _Setting], cause: _Setting | None) -> list[_Setting]:
    value = settings[need.on].value() if need.on in settings else None
    if need.holds(default_of(need.on) if value is None else value):
        return []
    idle = [settings[name] for name in need.keys if name in settings]
    return [each for each in idle if each.name not in need.overriding or (cause and cause.level > each.level)]


def default_of(name: str) -> Any:
    # An unset eval_strategy follows from eval_steps and early_stopping_patience.
    return None if name == "eval_strategy" else all_keys()[name].default
