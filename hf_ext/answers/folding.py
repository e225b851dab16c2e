"""For the time of a generation, multiply by copies of the weights that are quicker to use. The model's own stay.

A copy has the adapter folded in, is dequantized, and on a CPU is laid out for oneDNN, which otherwise rearranges the
weight in every product.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor, nn

from hf_ext.outputs.trained import is_quick
from hf_ext.step.memory.budget import spare_bytes
from hf_ext.system.attributes import replaced

LEAST_KEPT = 0.95  # of an adapter's update, once its sum with the weight is rounded to 16 bits
_QUANTIZED = ("Linear4bit", "Linear8bitLt")


@contextmanager
def folded(model: Any, max_memory_MB: int | None = None) -> Iterator[None]:
    """Layers are copied until half of the spare memory is taken. Inside another such block, this does nothing."""
    device = model.device
    changes: list[tuple[Any, str, Any]] = [(model, "is_folded", True)]
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else model.dtype
    packs = device.type == "cpu" and torch.backends.mkldnn.is_available() and is_quick(dtype, device)
    room = 0 if "is_folded" in vars(model) else spare_bytes(device, max_memory_MB) // 2
    for layer, base in _linear_layers(model):
        quantized, size = type(base).__name__ in _QUANTIZED, base.in_features * base.out_features
        if not (packs or quantized or layer is not base) or size * (dtype.itemsize + 12) > room:  # fp32 on the way
            continue
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            weight = dequantize_bnb_weight(base.weight, getattr(base, "state", None)) if quantized else base.weight
            total = None if layer is base else _with_update(layer, weight, dtype)
            layer, weight = (base, weight.to(dtype)) if total is None else (layer, total)
            weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64) if packs else weight
            bias = None if base.bias is None else base.bias.to(dtype)
        changes.append((layer, "forward", partial(_linear, layer.forward, weight, bias)))
        room -= size * dtype.itemsize
    with replaced(*changes):
        yield


def _linear_layers(module: nn.Module) -> Iterator[tuple[Any, Any]]:
    """Each layer, with the one that holds its weight. Sharded weights and those behind a device hook are left out."""
    for name, layer in module.named_children():
        base = layer.base_layer if isinstance(layer, lora.LoraLayer) else layer
        if type(base) is nn.Linear or type(base).__name__ in _QUANTIZED:
            whole = not hasattr(base.weight, "ds_id") and not hasattr(base.weight, "device_mesh")
            if whole and "forward" not in vars(layer) | vars(base):
                yield layer, base
        elif not name.startswith("lora_"):
            yield from _linear_layers(layer)


def _with_update(layer: Any, weight: Tensor, dtype: torch.dtype) -> Tensor | None:
    """None if the adapter is off, is more than a plain sum, or would be rounded away."""
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if layer.disable_adapters or layer.merged or layer.lora_variant or len(names) != 1 or layer.lora_bias[names[0]]:
        return None
    update = (layer.lora_B[names[0]].weight.float() * layer.scaling[names[0]]) @ layer.lora_A[names[0]].weight.float()
    total = (weight + update).to(dtype)
    kept = (total - weight.to(dtype)).float().flatten() @ update.flatten()
    return total if kept >= LEAST_KEPT * (update.flatten() @ update.flatten()) else None


def _linear(own: Any, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if x.dtype != weight.dtype and not torch.is_autocast_enabled(x.device.type):  # Some routers run in fp32.
        return own(x)
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)
