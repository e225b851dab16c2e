"""A layer's fused experts, each on its own tokens, with LoRA's low-rank term computed on those tokens too.

PEFT would add the update to the whole stack of weights in every pass, and take the whole stack's gradient.
"""

from contextlib import nullcontext
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.nn import functional

from hf_ext.model.quantized_experts import quantized_stacks
from hf_ext.step.layers.frozen import stand_in_for
from hf_ext.step.layers.grouped import CPU_TILE, grouped_matmul
from hf_ext.step.layers.lora import active_adapters
from hf_ext.step.layers.running import compute_dtype


def grouping_experts(model: nn.Module) -> list[tuple[Any, str, Any]]:
    """The changes to hold for a pass. The experts and their wrappers are still called, so their hooks fire."""
    wrappers = [module for module in model.modules() if isinstance(module, ParamWrapper)]
    changes: list[tuple[Any, str, Any]] = []
    for block in [module for module in model.modules() if "experts" in module._modules]:
        module = block.experts
        module = module.get_base_layer() if isinstance(module, ParamWrapper) else module
        own = [wrapper for wrapper in wrappers if wrapper.get_base_layer() is module]
        if hasattr(module, "_apply_gate") and not (module.has_post_expert_norm or module._is_expert_parallel):
            experts = _Routed(module, own, module.is_transposed, module.has_bias)
        elif hasattr(module, "expert_dim") and hasattr(module, "act_fn") and hasattr(block, "top_k"):
            experts = _Masked(module, own, block.top_k)
        else:
            continue
        changes += [(w, "_activate_lora", _inactive) for w in (*experts.up.wrappers, *experts.down.wrappers)]
        changes.append((module, "forward", experts.call))
    return changes


def _inactive(adapters: list[str]) -> nullcontext[None]:
    return nullcontext()


class _Routed:
    """Experts that keep to transformers' ExpertsInterface."""

    def __init__(self, module: Any, wrappers: list[Any], transposed: bool, bias: bool) -> None:
        names = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"
        self.module, self.bias = module, bias
        self.up, self.down = (_Stack(module, name, wrappers, not transposed) for name in names)
        # The compiler knows a function by its code, and any other callable by its identity.
        self.call = lambda *args, **kwargs: self.forward(*args, **kwargs)

    def activate(self, x: Tensor) -> Tensor:
        return self.module._apply_gate(x) if self.module.has_gate else self.module.act_fn(x)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        module, dtype = self.module, compute_dtype(hidden_states)
        tiled = hidden_states.is_cpu and (torch.is_grad_enabled() or len(hidden_states) > CPU_TILE)
        places, choices, ends = _sort(top_k_index, module.num_experts, CPU_TILE if tiled else 1)
        tokens = choices // top_k_index.shape[1]
        # Rows that only fill up a tile have a weight of 0, so they give and get nothing.
        weights = top_k_weights.new_zeros(tokens.shape).scatter(0, places.flatten(), top_k_weights.flatten())
        x = self.up(_Move.apply(hidden_states.to(dtype), tokens, places, True), ends)
        if self.bias:
            biases = getattr(module, f"{self.up.name}_bias").to(dtype)
            x = x + functional.embedding(top_k_index.flatten()[choices], biases)
        x = self.activate(x) * weights.to(dtype)[:, None]
        out = _Move.apply(self.down(x.to(dtype), ends), tokens, places, False)
        if self.bias:
            shares = out.new_zeros(len(out), module.num_experts).scatter(1, top_k_index, top_k_weights.to(dtype))
            out = out + shares @ module.down_proj_bias.to(dtype)
        return out.to(hidden_states.dtype)


class _Masked(_Routed):
    """Experts that are each handed every token, as zeros where they were not chosen. Llama 4 has those."""

    def __init__(self, module: Any, wrappers: list[Any], top_k: int) -> None:
        super().__init__(module, wrappers, transposed=True, bias=False)
        self.top_k = top_k

    def activate(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return self.module.act_fn(gate) * up

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        x = hidden_states.unflatten(0, (self.module.num_experts, -1))
        chosen = x.detach().abs().amax(-1).topk(self.top_k, dim=0).indices
        rows = chosen[..., None].expand(-1, -1, x.shape[-1])
        out = super().forward(x.gather(0, rows).flatten(0, 1), chosen.reshape(-1, 1), x.new_ones(chosen.numel(), 1))
        return torch.zeros_like(x).scatter(0, rows, out.view(rows.shape)).flatten(0, 1)


class _Stack:
    """One weight of all experts, with its adapters. With `flip` it is stored as [experts, outputs, inputs]."""

    def __init__(self, module: Any, name: str, wrappers: list[Any], flip: bool) -> None:
        self.module, self.name, self.flip = module, name, flip
        self.wrappers = [wrapper for wrapper in wrappers if wrapper.parameter_name == name]
        quantized, weights = quantized_stacks(module).get(name), module._parameters[name]
        self.stand_in = stand_in_for(quantized, weights.device) if quantized else None
        self.width = (quantized.state.shape if quantized else getattr(weights, "ds_shape", weights.shape))[
            1 if flip else 2
        ]

    def __call__(self, x: Tensor, ends: Tensor) -> Tensor:
        weights = getattr(self.module, self.name) if self.stand_in is None else self.stand_in
        width, update = self.width, None
        for wrapper in self.wrappers:
            for name in [name for name in active_adapters(wrapper) if name in wrapper.lora_A]:
                rank = wrapper.r[name]
                a = wrapper.lora_A[name].weight.unflatten(0, (-1, rank))
                b = (wrapper.lora_B[name].weight * wrapper.scaling[name]).unflatten(1, (rank, -1)).permute(2, 1, 0)
                # PEFT takes a stack that does not say otherwise to be flipped.
                pair = (a, b) if self.flip == wrapper._did_swap_in_out_features else (b, a)
                # [experts, rank, inputs or outputs]. A GPU's kernel wants rows of a multiple of 16 bytes.
                down, up = (functional.pad(m.to(x.dtype), (0, 0, 0, -rank % 8)).contiguous() for m in pair)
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
