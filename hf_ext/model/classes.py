"""Which of transformers' Auto classes loads a checkpoint as it was published."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from peft import load_peft_weights
from transformers.models.auto import modeling_auto

CAUSAL = "AutoModelForCausalLM"
# For each, the model's class by `model_type`.
_CLASSES = {
    CAUSAL: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForMultimodalLM": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
}


def auto_name(settings: Mapping[str, Any]) -> str:
    """For what a config.json holds. Of some wrappers, AutoModelForCausalLM would load the text model alone."""
    if own_code := [auto for auto in _CLASSES if auto in (settings.get("auto_map") or {})]:
        return own_code[0]
    kind = settings.get("model_type", "")
    known = {auto: classes[kind] for auto, classes in _CLASSES.items() if kind in classes}
    named = [name for name in known.values() if name in (settings.get("architectures") or [])]
    wanted = named or list(known.values())[-1:]
    return next((auto for auto, name in known.items() if name in wanted), CAUSAL)


def auto_class(config: Any) -> Any:
    return getattr(transformers, auto_name(config.to_dict()))


def continues_text(config: Any) -> bool:
    """Whether the model predicts a text's next token from that text alone."""
    auto = auto_name(config.to_dict())
    if auto in getattr(config, "auto_map", {}):
        return True
    if auto == CAUSAL:
        return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    inputs = inspect.signature(getattr(transformers, _CLASSES[auto][config.model_type]).forward).parameters
    needed = {name for name, p in inputs.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD}
    return (
        not config.is_encoder_decoder and {"input_ids", "labels"} <= inputs.keys() and needed <= {"self", "input_ids"}
    )


def has_text_class(config: Any) -> bool:
    """Whether AutoModelForCausalLM loads this checkpoint too, as another class."""
    return auto_name(config.to_dict()) != CAUSAL and config.model_type in _CLASSES[CAUSAL]


def as_text_class(config: Any) -> None:
    if has_text_class(config):
        config.architectures = [_CLASSES[CAUSAL][config.model_type]]


def as_adapted(config: Any, adapter: Path) -> None:
    """Choose the class that the adapter in this folder was made for. In a wrapper, the layers lie deeper."""
    if has_text_class(config) and any(
        name.startswith("base_model.model.model.layers.") for name in load_peft_weights(str(adapter), "cpu")
    ):
        as_text_class(config)
