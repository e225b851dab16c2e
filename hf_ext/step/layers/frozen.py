"""Multiply by a frozen weight, held in the form that the plan can afford: 4-bit, dense, or packed for a CPU."""

from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

# An operator takes only tensors, so a weight in any other form is found by the address of a stand-in.
_weights: "WeakValueDictionary[int, Any]" = WeakValueDictionary()


class FrozenWeight:
    def __init__(self, base: Any) -> None:
        self.base = base
        self.quantized, self.flipped = type(base).__name__ == "Linear4bit", not isinstance(base, nn.Linear)
        self.dense: Tensor | None = None
        self.packed: list[Tensor] = []
        self.opaque = self.quantized
        self.stand_in = stand_in_for(self, base.weight.device)

    def hold(self, dtype: torch.dtype, dequantize: bool, pack: bool) -> None:
        self.dense = self.read(dtype) if self.quantized and dequantize and not pack else None
        if not pack:
            self.packed = []
        elif not self.packed:
            # oneDNN otherwise rearranges the weight in every product. Each direction wants a layout of its own.
            weight = self.read(dtype)
            self.packed = [torch.ops.mkldnn._reorder_linear_weight(w.contiguous(), 1024) for w in (weight.t(), weight)]
        self.opaque = pack or (self.quantized and not dequantize)
        self.copied_from = self._mark()

    def is_stale(self) -> bool:
        """Whether the weight was edited after a copy was made, as when a callback merges an adapter into it."""
        return (bool(self.packed) or self.dense is not None) and self._mark() != self.copied_from

    def _mark(self) -> tuple[int, list[float]]:
        weight = self.base.weight
        return weight.data_ptr(), weight.data.flatten()[::1009][:16].tolist() if self.packed else []

    def read(self, dtype: torch.dtype) -> Tensor:
        """[outputs, inputs]"""
        weight = self.base.weight
        if self.quantized:
            from bitsandbytes.functional import dequantize_4bit

            return dequantize_4bit(weight.data, weight.quant_state).to(dtype)
        return (weight.t() if self.flipped else weight).to(dtype)

    def operand(self, dtype: torch.dtype) -> Tensor:
        """What to give `frozen_matmul`."""
        if self.opaque:
            return self.stand_in
        return self.read(dtype) if self.dense is None else self.dense


def stand_in_for(weight: Any, device: torch.device) -> Tensor:
    stand_in = torch.empty(1, dtype=torch.uint8, device=device)
    _weights[stand_in.data_ptr()] = weight
    return stand_in


def held_weight(operand: Tensor) -> Any:
    return _weights[operand.data_ptr()] if operand.dtype == torch.uint8 else None


def frozen_matmul(
    x: Tensor, operand: Tensor, forward: bool, width: int, low_rank: list[Tensor], bias: Tensor | None = None
) -> Tensor:
    """`x` times the weight's transpose, or in the backward pass the weight itself. The result has `width` columns.

    If `low_rank` holds two matrices, their product joins the matmul's own fp32 sum. Added to a result that is already
    in 16 bits, any part of it below half the last bit would be lost.
    """
    return (_opaque if torch.compiler.is_compiling() else _matmul)(x, operand, forward, width, low_rank, bias)


def _matmul(
    x: Tensor, operand: Tensor, forward: bool, width: int, low_rank: list[Tensor], bias: Tensor | None
) -> Tensor:
    held = held_weight(operand)
    update = torch.mm(*low_rank) if low_rank else None
    if held and held.packed:
        return onednn_linear(x, held.packed[forward], bias, update)
    weight = held.read(x.dtype) if held else operand
    if bias is not None and x.is_cpu and x.dtype == torch.bfloat16 and _onednn_has_bf16():
        return onednn_linear(x, weight, bias, update)
    weight = weight.t() if forward else weight
    out = x @ weight if update is None else update.addmm_(x, weight)
    # This matmul takes one addend. Added last, the bias costs a rounding, which favours neither side of the update.
    return out if bias is None else out.add_(bias)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, update: Tensor | None) -> Tensor:
    if update is None:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(x, update, weight, bias, "add")


@cache
def _onednn_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


# Seeing inside, the compiler would keep a dequantized weight for the backward pass, and copy the result to add to it.
# This runs 14 times a layer, and `custom_op` would wrap each call in Python for an autograd that it does not need.
_OPERATOR = "hf_ext::frozen_matmul"
torch.library.define(_OPERATOR, torch.library.infer_schema(_matmul, mutates_args=()))
torch.library.impl(_OPERATOR, "default", _matmul)
_opaque = torch.ops.hf_ext.frozen_matmul.default


@torch.library.register_fake(_OPERATOR)
def _(x: Tensor, operand: Tensor, forward: bool, width: int, *addends: Any) -> Tensor:
    return x.new_empty(x.shape[0], width)
