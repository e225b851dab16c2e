"""Which layers and experts a new adapter changes, and at what rank."""

import json
import re
from pathlib import Path
from typing import Any

from hf_ext.model.anatomy import expert_weights, linear_layers, routers, text_modules, towers
from hf_ext.recipe.fields import ModelArguments
from hf_ext.recipe.keys import did_you_mean
from hf_ext.system.errors import UserError

EXPERT_RANK_DIVISOR = 4
_FIELDS = ("target_modules", "target_parameters", "exclude_modules", "rank_pattern", "alpha_pattern")


def choose_targets(base: Any, model: ModelArguments) -> dict[str, Any]:
    """As fields of a LoraConfig."""
    wanted, experts, excluded = model.lora_target_modules or "all-linear", expert_weights(base), None
    if wanted == "all-linear":
        modules: Any = linear_layers(base)
    else:
        names = list(text_modules(base))
        check_names(base, "lora_target_modules", wanted, [name for each in experts for name in _names_of(each)])
        experts = [each for each in experts if any(matches(name, wanted) for name in _names_of(each))]
        if named := [name for name in routers(base) if matches(name, wanted)]:
            raise UserError(f"lora_target_modules names the router {named[0]}, which takes no adapter. Leave it out.")
        modules = wanted if isinstance(wanted, str) else [w for w in wanted if any(matches(n, [w]) for n in names)]
        if beside := towers(base):
            excluded = rf"({'|'.join(map(re.escape, beside))})(\..*)?"
    found = {"target_modules": modules, "exclude_modules": excluded}
    if not experts:
        return found
    rank = model.lora_expert_r or max(1, model.lora_r // EXPERT_RANK_DIVISOR)
    alpha = model.lora_alpha * (rank / model.lora_r) ** (0.5 if model.use_rslora else 1)  # for the same scale
    # PEFT may add a pattern of its own, and takes the first that matches. In a saved config, "(" sorts before that.
    pattern = f"({'|'.join(sorted({re.escape('.'.join(name.split('.')[-2:])) for name in experts}))})"
    return found | {"target_parameters": experts, "rank_pattern": {pattern: rank}, "alpha_pattern": {pattern: alpha}}


def saved_targets(checkpoint: Path) -> dict[str, Any]:
    """Those of the adapter in a checkpoint, whatever the defaults were when it was begun."""
    saved = json.loads((checkpoint / "adapter_config.json").read_bytes())
    return {name: saved[name] for name in _FIELDS if saved.get(name) is not None}


def matches(name: str, wanted: str | list[str]) -> bool:
    """As PEFT reads a regular expression, or a list of names."""
    if isinstance(wanted, str):
        return bool(re.fullmatch(wanted, name))
    return any(name == each or name.endswith(f".{each}") for each in wanted)


def check_names(base: Any, key: str, wanted: str | list[str], also: list[str]) -> None:
    """PEFT is content if one name matches, so a typo beside it would silently leave layers untrained."""
    modules = text_modules(base)
    for name in wanted if isinstance(wanted, list) else ():
        if not any(matches(module, [name]) for module in [*modules, *also]):
            weighted = [n for n, module in modules.items() if "weight" in module._parameters]
            layers = sorted({n.rpartition(".")[2] for n in [*weighted, *also]})
            hint = did_you_mean(name, layers)
            raise UserError(f'{key}: the text model has no module "{name}".{hint} Its layers: {", ".join(layers)}.')


def _names_of(expert_weight: str) -> set[str]:
    """A fused matrix also goes by the names of its halves."""
    return {expert_weight.replace("gate_up_proj", name) for name in ("gate_up_proj", "gate_proj", "up_proj")}
