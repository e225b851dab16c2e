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


@dataclass(frozen=True)
class Parts:
    causal: Any  # the model inside any PEFT wrapper
    config: Any  # of the text decoder
    layers: list[nn.Module]
    logit_scale: float
    logit_softcap: float
    longest: float  # past this, RoPE's frequencies depend on the longest example in the row

    def check_length(self, tokens: int) -> None:
        if tokens > self.longest:
            raise Unsupported("an example is so long that RoPE would rescale the others in its row")


def causal_lm(model: nn.Module) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [m for m in causal_lm(model).get_decoder().modules() if isinstance(m, GradientCheckpointingLayer)]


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


def find_parts(model: nn.Module) -> Parts:
    """Raises Unsupported for what a short probe could miss: effects that are small, or need long rows to show."""
    if not is_causal_lm(model):
        raise Unsupported("the model is not a causal language model")
    causal = causal_lm(model)
    config = causal.config.get_text_config()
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
    if getattr(config, "output_router_logits", False) and getattr(config, "router_aux_loss_coef", 1):
        raise Unsupported("the router's auxiliary loss depends on how a step is cut")
    if kinds := set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"the model's {min(kinds)} layers would mix the examples of a row")
    if getattr(config, "alibi", False):
        raise Unsupported("ALiBi ignores position_ids")
    if any(isinstance(module, nn.Conv1d) for module in causal.get_decoder().modules()):
        raise Unsupported("the model's convolutions would mix the examples of a row")
    if len(set((getattr(causal, "hf_device_map", None) or {}).values())) > 1:
        raise Unsupported("the model is spread over several devices")
    if not (layers := decoder_layers(model)) or causal.base_model is causal:
        raise Unsupported("the model's decoder layers were not found")
    find_head(causal)
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    softcap = getattr(config, "final_logit_softcapping", None) or 0.0
    return Parts(causal, config, layers, scale, softcap, _rope_limit(config))


def _rope_limit(config: Any) -> float:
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
