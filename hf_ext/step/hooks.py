"""Tell the user's code from the libraries', and find the user's hooks that the fast step would show other values."""

import inspect
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as every_module

_LIBRARIES = ("hf_ext", "transformers", "trl", "peft", "accelerate", "torch", "liger_kernel", "deepspeed")


class Hooks(NamedTuple):
    obstacle: str | None  # why only the stock step serves them
    inside: bool  # A forward hook may change a value, or its gradient, differently for each example.


def is_from_libraries(function: Any) -> bool:
    """Judged by where its code is, and the code of what it wraps, since a wrapper takes over the name."""
    function = getattr(function, "func", function)
    homes = [getattr(each, "__globals__", {}).get("__name__", "") for each in (function, inspect.unwrap(function))]
    return all(home.partition(".")[0] in _LIBRARIES and home != "torch.nn.functional" for home in homes)


def find_hooks(model: nn.Module, causal: Any) -> Hooks:
    modules = list(model.modules())
    # The fast step passes these by, or gives them other inputs and outputs.
    outer = [model, causal, *([model.base_model] if model is not causal else [])]
    outer += causal.get_output_embeddings().modules()
    forward = [every_module._global_forward_pre_hooks, every_module._global_forward_hooks]
    backward = [every_module._global_backward_pre_hooks, every_module._global_backward_hooks]
    backward += [hooks for m in modules for hooks in (m._backward_pre_hooks, m._backward_hooks)]
    backward += [hooks for p in model.parameters() for hooks in (p._backward_hooks, p._post_accumulate_grad_hooks)]
    if _has_users(forward + _forward_hooks(outer)):
        return Hooks("a hook on the model or its output head expects the whole batch", True)
    if _has_users(backward):
        return Hooks("a hook expects the gradient of each batch", True)
    # NEFTune's is a library's.
    noise = [hook for m in causal.get_input_embeddings().modules() for hook in m._forward_hooks.values()]
    noisy = any("require_grad" not in getattr(hook, "__name__", "") for hook in noise)
    return Hooks(None, noisy or _has_users(_forward_hooks(modules)))


def _forward_hooks(modules: list[nn.Module]) -> list[Any]:
    return [hooks for module in modules for hooks in (module._forward_pre_hooks, module._forward_hooks)]


def _has_users(tables: list[Any]) -> bool:
    return not all(is_from_libraries(hook) for hooks in tables if hooks for hook in hooks.values())
