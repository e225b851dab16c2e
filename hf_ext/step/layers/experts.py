"""A layer's fused experts, each on its own tokens, with LoRA's low-rank term computed on those tokens too.

PEFT would add the update to the whole stack of weights in every pass, and take the whole stack's gradient.
"""

from contextlib import nullcontext
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.nn import functional

from hf_ext.step.layers.grouped import CPU_TILE, grouped_matmul
from hf_ext.step.layers.lora import active_adapters
from hf_ext.step.layers.running import compute_dtype


def find_experts(model: nn.Module) -> list["Experts"]:
    """Those that keep to transformers' ExpertsInterface, which says how their weights are laid out."""
    wrappers = [module for module in model.modules() if isinstance(module, ParamWrapper)]
    found = []
    for module in model.modules():
        if hasattr(module, "_apply_gate") and not (module.has_post_expert_norm or module._is_expert_parallel):
            found.append(Experts(module, [wrapper for wrapper in wrappers if wrapper.get_base_layer() is module]))
    return found


class Experts:
    def __init__(self, module: Any, wrappers: list[Any]) -> None:
        self.module, names = module, ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        self.up, self.down = (_Stack(module, name, [w for w in wrappers if w.parameter_name == name]) for name in names)
        # The module and its wrappers are still called, so their hooks fire.
        self.changes = [(w, "_activate_lora", _inactive) for stack in (self.up, self.down) for w in stack.wrappers]
        self.changes.append((module, "forward", lambda *args, **kwargs: self.forward(*args, **kwargs)))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        module, dtype = self.module, compute_dtype(hidden_states)
        tile = CPU_TILE if hidden_states.is_cpu else 1
        places, choices, ends = _sort(top_k_index, module.num_experts, tile)
        tokens = choices // top_k_index.shape[1]
        # Rows that only fill up a tile have a weight of 0, so they give and get nothing.
        weights = top_k_weights.new_zeros(tokens.shape).scatter(0, places.flatten(), top_k_weights.flatten())
        weights, experts = weights.to(dtype)[:, None], top_k_index.flatten()[choices]
        x = self.up(_Move.apply(hidden_states.to(dtype), tokens, places, True), ends)
        if module.has_bias:
            x = x + functional.embedding(experts, getattr(module, f"{self.up.name}_bias")).to(dtype)
        x = module._apply_gate(x) if module.has_gate else module.act_fn(x)
        out = _Move.apply(self.down((x * weights).to(dtype), ends), tokens, places, False)
        if module.has_bias:
            shares = out.new_zeros(len(out), module.num_experts).scatter(1, top_k_index, top_k_weights.to(dtype))
            out = out + shares @ module.down_proj_bias.to(dtype)
        return out.to(hidden_states.dtype)


def _inactive(adapters: list[str]) -> nullcontext[None]:
    return nullcontext()


class _Stack:
    """One weight of all experts, with its adapters."""

    def __init__(self, module: Any, name: str, wrappers: list[Any]) -> None:
        self.module, self.name, self.wrappers = module, name, wrappers
        self.flip = not module.is_transposed

    def __call__(self, x: Tensor, ends: Tensor) -> Tensor:
        weights = getattr(self.module, self.name)
        width, update = weights.shape[2 - self.flip], None
        for wrapper in self.wrappers:
            for name in active_adapters(wrapper):
                if name in wrapper.lora_A:
                    rank, scale = wrapper.r[name], wrapper.scaling[name]
                    down = wrapper.lora_A[name].weight.unflatten(0, (-1, rank))
                    up = (wrapper.lora_B[name].weight * scale).unflatten(1, (rank, -1)).permute(2, 1, 0)
                    # A GPU's kernel wants rows of a multiple of 16 bytes.
                    down, up = (functional.pad(m.to(x.dtype), (0, 0, 0, -rank % 8)).contiguous() for m in (down, up))
                    low = grouped_matmul(x, down, ends, True, down.shape[1], None)
                    update = grouped_matmul(low, up, ends, False, width, update)
        return grouped_matmul(x, weights, ends, self.flip, width, update)


@torch.library.custom_op("hf_ext::sort_by_expert", mutates_args=())
def _sort(chosen: Tensor, experts: int, tile: int) -> tuple[Tensor, Tensor, Tensor]:
    """The row of each of the [tokens, k] choices; the choice of each row; and where each expert's rows end."""
    ids, order = chosen.flatten().sort(stable=True)
    bounds = torch.searchsorted(ids, torch.arange(experts + 1, device=ids.device))
    sizes = (bounds.diff() + tile - 1) // tile * tile
    ends = sizes.cumsum(0)
    rows = torch.arange(len(ids), device=ids.device) + (ends - sizes - bounds[:-1])[ids]
    choices = order.new_zeros(len(ids) + experts * (tile - 1)).scatter_(0, rows, order)
    return torch.empty_like(rows).scatter_(0, order, rows).view(chosen.shape), choices, ends.int()


@_sort.register_fake
def _(chosen: Tensor, experts: int, tile: int) -> tuple[Tensor, Tensor, Tensor]:
    sizes = chosen.shape, (chosen.numel() + experts * (tile - 1),), (experts,)
    places, choices, ends = (chosen.new_empty(size, dtype=torch.int64) for size in sizes)
    return places, choices, ends.int()


class _Move(torch.autograd.Function):
    """From tokens to their experts' rows, or summed back. Each is the other's gradient, and neither adds atomically."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor, spread: bool) -> Tensor:
        ctx.save_for_backward(tokens, places)
        ctx.spread = spread
        return _moved(x, tokens, places, spread)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, places = ctx.saved_tensors
        return _moved(grad, tokens, places, not ctx.spread), None, None, None


def _moved(x: Tensor, tokens: Tensor, places: Tensor, spread: bool) -> Tensor:
    if spread:
        return x.index_select(0, tokens)
    return x.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1, dtype=x.dtype)
