"""Fused experts in 4 bits. bitsandbytes quantizes linear layers only, and these are most of a mixture.

A stack's codes take the place of its parameter, so engines shard them. bitsandbytes' own way is a parametrization,
beside which PEFT cannot remove its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn

from hf_ext.model.anatomy import is_expert_stack
from hf_ext.system.attributes import replaced

_BLOCK = 64  # weights that share a scale


class QuantizedStack:
    def __init__(self, module: nn.Module, name: str, state: Any) -> None:
        self.module, self.name, self.state = module, name, state

    def reader(self) -> Callable[[int | slice], Tensor]:
        """What dequantizes one expert, or a slice of them."""
        from bitsandbytes.functional import dequantize_blockwise

        codes, state = self.module._parameters[self.name].data, self.state
        state.to(codes.device)
        scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        scales = scales.view(len(codes), -1)

        def read(which: int | slice) -> Tensor:
            part = codes[which]
            options = _BLOCK, state.quant_type, (*part.shape[:-1], state.shape[-1]), state.dtype
            return torch.ops.bitsandbytes.dequantize_4bit(part.reshape(-1, 1), scales[which].flatten(), *options)

        return read

    def read(self) -> Tensor:
        return self.reader()(slice(None))

    def zeros(self) -> Tensor:
        """Which take no memory."""
        device = self.module._parameters[self.name].device
        return torch.zeros((), dtype=self.state.dtype, device=device).expand(self.state.shape)


def quantized_stacks(module: nn.Module) -> dict[str, QuantizedStack]:
    return vars(module).get("quantized_stacks", {})


@contextmanager
def quantizing_experts(quant_type: str, double_quant: bool) -> Iterator[None]:
    """Load a model inside this. Each stack is quantized as it arrives."""
    from bitsandbytes.functional import quantize_4bit

    stacks: list[QuantizedStack] = []

    def quantize(module: nn.Module, name: str, weight: Any) -> nn.Parameter | None:
        if weight is None or weight.is_meta or not (weight.is_floating_point() and is_expert_stack(module, weight)):
            return None
        if weight.shape[-1] % 2 or weight[0].numel() % _BLOCK:
            return None
        codes, state = quantize_4bit(weight.data.contiguous(), None, None, _BLOCK, double_quant, quant_type)
        stacks.append(QuantizedStack(module, name, state))
        parameter = nn.Parameter(codes.view(*weight.shape[:-1], -1), requires_grad=False)
        vars(parameter).update(vars(weight))  # By a mark there, transformers knows not to draw it anew.
        return parameter

    with nn.modules.module.register_module_parameter_registration_hook(quantize):
        yield
    for stack in stacks:
        vars(stack.module).setdefault("quantized_stacks", {})[stack.name] = stack
        stack.module.forward = partial(_forward, stack.module)


@contextmanager
def adapting_quantized_experts(base: nn.Module) -> Iterator[None]:
    """Attach an adapter inside this. PEFT takes each stack for zeros of its shape, and adds its update to those."""
    stacks = [stack for module in base.modules() for stack in quantized_stacks(module).values()]
    with replaced(*((stack.module, stack.name, stack.zeros()) for stack in stacks)):
        yield
    for wrapper in [module for module in base.modules() if isinstance(module, ParamWrapper)]:
        if stack := quantized_stacks(wrapper.get_base_layer()).get(wrapper.parameter_name):
            vars(wrapper).update(get_param=stack.zeros, _activate_lora=partial(_showing_update, wrapper))


@contextmanager
def _showing_update(wrapper: Any, adapters: list[str]) -> Iterator[None]:
    updates = [wrapper.get_delta_weight(name) for name in adapters if name in wrapper.lora_A]
    with replaced((wrapper.get_base_layer(), wrapper.parameter_name, sum(updates, wrapper.get_param()))):
        yield


def _forward(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    stacks, updates = quantized_stacks(module).items(), vars(module)
    weights = [(name, stack.read().to(hidden_states.dtype).add_(updates.get(name, 0))) for name, stack in stacks]
    with replaced(*((module, name, weight) for name, weight in weights)):
        return type(module).forward(module, hidden_states, *args, **kwargs)
