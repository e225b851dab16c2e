"""A LoRA layer's forward and backward pass in one piece, over a plain or 4-bit frozen weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_ext.step.layers.frozen import FrozenWeight, frozen_matmul
from hf_ext.step.layers.running import compute_dtype


class FusedLora:
    """Stand-ins for the `forward` of a model's plain LoRA layers, and the keys of their dropout masks.

    Element [t, d] is dropped when rows[t] * columns[d], modulo 2**32, falls in the lowest share p of its range. Both
    keys are drawn afresh for each micro-batch, and columns are odd, so each element is dropped with probability p,
    and multiplicative hashing leaves pairs uncorrelated. That costs one multiplication where a generator costs
    dozens of operations, and the backward pass makes the mask again from its keys.
    """

    def __init__(self, model: nn.Module) -> None:
        self.layers = [_Layer(module, self) for module in model.modules() if is_plain_lora(module)]
        self.dropouts = [f.dropout for f in self.layers if f.rate]
        if not self.layers:
            return
        device = self.layers[0].down.weight.device
        widths = [f.down.in_features if f.rate else 0 for f in self.layers]
        self.rows: Tensor | None = None
        self.columns = torch.empty(sum(widths), dtype=torch.int32, device=device)
        # The scales are data and not constants, so one compiled graph serves with dropout on and off.
        self.choices = torch.tensor([[f.scale, f.scale / (1 - f.rate)] for f in self.layers], device=device)
        self.scales = self.choices[:, 0].clone()
        for layer, columns, scale in zip(self.layers, self.columns.split(widths), self.scales, strict=True):
            layer.columns, layer.gain = columns.detach(), scale.detach()

    def forwards(self) -> dict[nn.Module, Callable[..., Tensor]]:
        """For the layers whose adapter is on now."""
        return {f.module: f.call for f in self.layers if active_adapters(f.module) == [f.name]}

    def draw(self, tokens: int, compiling: bool = False) -> Tensor | None:
        """New masks for a micro-batch. Returns the row keys, if masks will be made."""
        if not self.dropouts:
            return None
        dropping = self.dropouts[0].training
        self.scales.copy_(self.choices[:, int(dropping)])
        self.rows = self.columns.new_ones(tokens) if dropping or compiling else None
        if self.rows is not None and dropping:
            self.rows.random_(-(2**31), 2**31)
            self.columns.random_(-(2**31), 2**31).bitwise_or_(1)
        elif compiling:
            self.columns.fill_(2**31 - 1)  # masks that keep everything
        return self.rows

    def hold_weights(self, dtype: torch.dtype, dequantize: bool, pack: bool) -> None:
        for layer in self.layers:
            layer.frozen.hold(dtype, dequantize, pack)


def active_adapters(module: nn.Module) -> list[str]:
    return [] if module.disable_adapters or module.merged else module.active_adapters


def is_plain_lora(module: nn.Module) -> bool:
    """One active adapter with no variant such as DoRA, over a frozen linear layer that nobody has hooked."""
    if type(module).__module__ not in ("peft.tuners.lora.layer", "peft.tuners.lora.bnb"):
        return False
    if type(module).__name__ not in ("Linear", "Linear4bit") or len(active_adapters(module)) != 1:
        return False
    name, base = module.active_adapters[0], module.base_layer
    if name not in module.lora_A or module.lora_variant:
        return False
    known = type(base).__name__ in ("Linear", "FalconLinear", "Conv1D", "Linear4bit")
    hooked = any(part._forward_hooks or part._forward_pre_hooks for part in module.modules() if part is not module)
    dropped = getattr(module.lora_dropout[name], "p", 0.0) == 1
    return known and not (hooked or dropped or base.weight.requires_grad or module.lora_B[name].bias is not None)


class _Layer:
    columns: Tensor
    gain: Tensor

    def __init__(self, module: nn.Module, keys: FusedLora) -> None:
        self.module, self.name = module, (name := module.active_adapters[0])
        self.base, self.down, self.up = module.base_layer, module.lora_A[name], module.lora_B[name]
        self.dropout, self.scale, self.keys = module.lora_dropout[name], module.scaling[name], keys
        self.rate: float = getattr(self.dropout, "p", 0.0)
        self.frozen = FrozenWeight(self.base)
        # The compiler knows a function by its code. Any other callable it knows by identity, and would compile anew.
        self.call = lambda x: self.forward(x)

    def forward(self, x: Tensor) -> Tensor:
        dtype = compute_dtype(x)
        weight = self.frozen.operand(dtype)
        flat = x.reshape(-1, x.shape[-1]).to(dtype)
        down, up = self.down.weight.to(dtype), (self.up.weight * self.gain).to(dtype)
        rows = self.keys.rows if self.rate else None
        if rows is not None and len(rows) != len(flat):
            rows = rows[: len(flat)]  # an expert sees only some of the tokens
        bias = None if self.base.bias is None else self.base.bias.to(dtype)
        out = _Lora.apply(flat, weight, bias, down, up, rows, self.columns, round(self.rate * 2**32) - 2**31)
        return out.view(*x.shape[:-1], len(up))


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        rows: Tensor | None,
        columns: Tensor,
        floor: int,
    ) -> Tensor:
        low = (x if rows is None else x * _mask(rows[:, None] * columns, floor, x.dtype)) @ down.t()
        ctx.save_for_backward(x, weight, down, up, rows, columns, low)
        ctx.floor = floor
        return frozen_matmul(x, weight, True, len(up), [low, up.t()], bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, down, up, rows, columns, low = ctx.saved_tensors
        grad_low = grad @ up
        grad_x = frozen_matmul(grad, weight, False, x.shape[1], [grad_low, down] if rows is None else [])
        if rows is not None:
            # With the factors in the same order, the compiler would store the forward pass's mask: slower and larger.
            mask = _mask(columns * rows[:, None], ctx.floor, x.dtype)
            x, grad_x = x * mask, grad_x.addcmul_(grad_low @ down, mask)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, None, grad_bias, grad_low.t() @ x, grad.t() @ low, None, None, None


def _mask(hashes: Tensor, floor: int, dtype: torch.dtype) -> Tensor:
    return hashes.ge_(floor).to(dtype)
