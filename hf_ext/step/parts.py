"""Find the parts of a causal LM that the step needs, the same way for every architecture."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto import modeling_auto as auto

from hf_ext.step.hooks import is_from_libraries
from hf_ext.step.rows.examples import Unsupported

#: For each kind of layer that a flat row serves: what it must call, besides a convolution for each of its Conv1d.
MIXING: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["attention", "full_attention", "chunked_attention", "indexed_attention"], ("attention",)),
    "sliding_attention": ("attention",),
    "linear_attention": ("scan",),
    "hybrid": ("attention", "scan"),
    **dict.fromkeys(["conv", "mlp", "moe"], ()),
}
# Config keys whose value, to this power, multiplies the logits.
_LOGIT_SCALES = {
    "logit_scale": 1,
    "output_multiplier": 1,
    "lm_head_multiplier": 1,
    "logits_scaling": -1,
    "logits_mup_width_multiplier": -1,
}


@dataclass(frozen=True)
class Parts:
    causal: Any  # the model inside any PEFT wrapper
    backbone: Any  # all of it but the head
    config: Any  # of the text decoder
    layers: list[nn.Module]
    kinds: list[str]  # of those layers
    logit_scale: float
    logit_softcap: float
    longest: float  # past this, RoPE's frequencies depend on the longest example in the row

    def check_length(self, tokens: int) -> None:
        if tokens > self.longest:
            raise Unsupported("an example is so long that RoPE would rescale the others in its row")


def causal_lm(model: nn.Module) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    found = [m for m in causal_lm(model).get_decoder().modules() if isinstance(m, GradientCheckpointingLayer)]
    inner = {m for layer in found for child in layer.children() for m in child.modules()}
    return [layer for layer in found if layer not in inner]


def is_causal_lm(model: nn.Module) -> bool:
    names = {
        *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    }
    causal = causal_lm(model)
    named = isinstance(causal, PreTrainedModel) and any(cls.__name__ in names for cls in type(causal).__mro__)
    return named and not causal.config.is_encoder_decoder


def context_of(model: nn.Module) -> int:
    return getattr(causal_lm(model).config.get_text_config(), "max_position_embeddings", None) or 2**20


def check_plain_loss(model: nn.Module) -> None:
    """Raises Unsupported unless the model's loss should be the cross-entropy of its logits."""
    if not is_causal_lm(model):
        raise Unsupported("the model is not a causal language model")
    causal = causal_lm(model)
    adapter = getattr(model, "active_peft_config", None)
    if getattr(adapter, "is_prompt_learning", False):
        raise Unsupported("prompt tuning adds tokens of its own")
    if getattr(adapter, "alora_invocation_tokens", None) or getattr(adapter, "peft_type", "") in (
        "ADALORA",
        "XLORA",
        "LILY",
    ):
        raise Unsupported("the adapter has a forward pass or loss of its own")
    # Accelerate's autocast wrapper keeps what it wraps as _original_forward.
    forwards = [getattr(m, "_original_forward", m.forward) for m in (model, causal, *decoder_layers(model))]
    if (
        not all(map(is_from_libraries, [type(causal).forward, *forwards]))
        or causal.loss_function is not ForCausalLMLoss
    ):
        raise Unsupported("the model has a custom forward pass or loss")


def find_parts(model: nn.Module) -> Parts:
    """Raises Unsupported for what a short probe could miss: effects that are small, or need long rows to show."""
    check_plain_loss(model)
    causal = causal_lm(model)
    config = causal.config.get_text_config()
    if getattr(config, "alibi", False):
        raise Unsupported("ALiBi ignores position_ids")
    if len(set((getattr(causal, "hf_device_map", None) or {}).values())) > 1:
        raise Unsupported("the model is spread over several devices")
    layers = decoder_layers(model)
    owners = [m for m in causal.modules() if isinstance(m, PreTrainedModel) and layers and layers[0] in m.modules()]
    if len(owners) < 2:
        raise Unsupported("the model's decoder layers were not found")
    if not owners[-1]._can_set_attn_implementation():
        raise Unsupported("not every layer's attention goes through AttentionInterface")
    backbone = owners[-1] if causal.base_model is causal else causal.base_model
    kinds = list(getattr(config, "layer_types", None) or ["attention"] * len(layers))[: len(layers)]
    if len(kinds) < len(layers):
        raise Unsupported("the config does not name the kind of each layer")
    if unknown := set(kinds) - MIXING.keys():
        raise Unsupported(f"the model's {min(unknown)} layers would mix the examples of a row")
    find_head(causal)
    powers = _LOGIT_SCALES | ({"logits_scaling": 1} if config.model_type == "hyperclovax" else {})
    scale = math.prod((getattr(config, key, None) or 1.0) ** power for key, power in powers.items())
    softcap = getattr(config, "final_logit_softcapping", None) or 0.0
    return Parts(causal, backbone, config, layers, kinds, scale, softcap, rope_limit(config))


def rope_limit(config: Any) -> float:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return config.max_position_embeddings if rope.get("rope_type") == "dynamic" else math.inf


def find_head(causal: Any) -> tuple[nn.Module, Callable[[], tuple[Tensor, Tensor | None]]]:
    """The module whose call now projects onto the vocabulary, and what reads its weight and bias during that call."""
    head = causal.get_output_embeddings()
    if hasattr(head, "original_module") and (head.disable_adapters or not head.active_adapters):
        head = head.original_module
    elif hasattr(head, "token_adapter"):
        rows = head.token_adapter
        return rows, lambda: (rows.get_merged_weights(rows.active_adapters), rows.base_layer.bias)
    elif hasattr(head, "modules_to_save"):
        head = head.modules_to_save[head.active_adapters[0]]
    if getattr(type(head), "forward", None) is not nn.Linear.forward:
        raise Unsupported("the output head is not a plain linear layer")
    return head, lambda: (head.weight, head.bias)
