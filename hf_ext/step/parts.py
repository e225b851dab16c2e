"""Find the parts of a causal LM that the step needs, the same way for every architecture."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_ext.step.rows.examples import Unsupported

_LIBRARIES = ("hf_ext", "transformers", "trl", "peft", "accelerate", "torch", "liger_kernel", "deepspeed")


@dataclass(frozen=True)
class Parts:
    causal: Any  # the model inside any PEFT wrapper
    config: Any  # of the text decoder
    layers: list[nn.Module]
    head: nn.Module  # the module whose call projects onto the vocabulary
    head_weights: Callable[[], tuple[Tensor, Tensor | None]]  # valid while `head` is being called
    logit_scale: float
    logit_softcap: float
    longest: float  # past this, RoPE's frequencies depend on the longest example in the row


def causal_lm(model: nn.Module) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [m for m in causal_lm(model).get_decoder().modules() if isinstance(m, GradientCheckpointingLayer)]


def is_causal_lm(model: nn.Module) -> bool:
    names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    causal = causal_lm(model)
    return any(cls.__name__ in names for cls in type(causal).__mro__) and not causal.config.is_encoder_decoder


def is_from_libraries(function: Any) -> bool:
    """Judged by where its code is, and the code of what it wraps, since a wrapper takes over the name."""
    function = getattr(function, "func", function)
    homes = [getattr(each, "__globals__", {}).get("__name__", "") for each in (function, inspect.unwrap(function))]
    return all(home.partition(".")[0] in _LIBRARIES for home in homes)


def hooks_of(module: nn.Module) -> list[Any]:
    kinds = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return [hook for hooks in kinds for hook in hooks.values()]


def outer_modules(model: nn.Module) -> list[nn.Module]:
    """The head, and what wraps the decoder. The fast step passes these by, or gives them other inputs and outputs."""
    causal = causal_lm(model)
    return [
        model,
        causal,
        *([model.base_model] if model is not causal else []),
        *causal.get_output_embeddings().modules(),
    ]


def has_users_hook(modules: list[nn.Module]) -> bool:
    shared = [*every_module._global_forward_pre_hooks.values(), *every_module._global_forward_hooks.values()]
    return not all(map(is_from_libraries, [*shared, *(hook for module in modules for hook in hooks_of(module))]))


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
    if not (layers := decoder_layers(model)):
        raise Unsupported("the model's decoder layers were not found")
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    softcap = getattr(config, "final_logit_softcapping", None) or 0.0
    return Parts(causal, config, layers, *_head(causal.get_output_embeddings()), scale, softcap, _rope_limit(config))


def _rope_limit(config: Any) -> float:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return config.max_position_embeddings if rope.get("rope_type") == "dynamic" else math.inf


def _head(head: Any) -> tuple[nn.Module, Callable[[], tuple[Tensor, Tensor | None]]]:
    if hasattr(head, "original_module") and (head.disable_adapters or not head.active_adapters):
        head = head.original_module
    elif hasattr(head, "token_adapter"):
        rows = head.token_adapter
        return rows, lambda: (rows.get_merged_weights(rows.active_adapters), rows.base_layer.bias)
    elif hasattr(head, "modules_to_save"):
        head = head.modules_to_save[head.active_adapters[0]]
    if type(head).forward is not nn.Linear.forward:
        raise Unsupported("the output head is not a plain linear layer")
    return head, lambda: (head.weight, head.bias)
