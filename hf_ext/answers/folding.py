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
from hf_ext.step.layers.frozen import onednn_linear
from hf_ext.step.memory.budget import spare_bytes
from hf_ext.system.attributes import replaced

LEAST_KEPT = 0.95  # of an adapter's update, once its sum with the weight is rounded to 16 bits
KERNEL_BYTES = 200 * 2**20  # what oneDNN may come to keep
_QUANTIZED = ("Linear4bit", "Linear8bitLt")


@contextmanager
def folded(model: Any, max_memory_MB: int | None = None) -> Iterator[None]:
    """Layers are copied until half of the spare memory is taken. Inside another such block, this does nothing."""
    device = model.device
    changes: list[tuple[Any, str, Any]] = [(model, "is_folded", True)]
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else model.dtype
    packs = device.type == "cpu" and torch.backends.mkldnn.is_available() and is_quick(dtype, device)
    mapped = model.get_memory_footprint() if device.type == "cpu" else 0  # Weights count only once they are read.
    room = 0 if "is_folded" in vars(model) else (spare_bytes(device, max_memory_MB) - mapped - KERNEL_BYTES) // 2
    for layer, base in _linear_layers(model):
        quantized, size = type(base).__name__ in _QUANTIZED, base.in_features * base.out_features
        if size * (dtype.itemsize + 12) > room:  # It is in fp32 on the way.
            continue
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            weight = dequantize_bnb_weight(base.weight, getattr(base, "state", None)) if quantized else base.weight
            matrices = _folded_in(weight, low_rank := _low_rank(layer), dtype)
            held = [torch.ops.mkldnn._reorder_linear_weight(m.contiguous(), 64) if packs else m for m in matrices]
            bias = None if base.bias is None else base.bias.to(dtype)
        owner = layer if low_rank else base
        changes.append((owner, "forward", partial(_linear, owner.forward, held, bias)))
        room -= size * dtype.itemsize if packs or quantized or low_rank or dtype != weight.dtype else 0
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


def _low_rank(layer: Any) -> list[Tensor]:
    """A and the scaled B, of an adapter that is on and is a plain sum."""
    names = [name for name in getattr(layer, "active_adapters", []) if name in layer.lora_A]
    if len(names) != 1 or layer.disable_adapters or layer.merged or layer.lora_variant or layer.lora_bias[names[0]]:
        return []
    return [layer.lora_A[names[0]].weight.float(), layer.lora_B[names[0]].weight.float() * layer.scaling[names[0]]]


def _folded_in(weight: Tensor, low_rank: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The sum alone. If rounding would lose the update, the weight, A and B."""
    if low_rank:
        update = low_rank[1] @ low_rank[0]
        total = (weight + update).to(dtype)
        kept = (total - weight.to(dtype)).float().flatten() @ update.flatten()
        if kept >= LEAST_KEPT * (update.flatten() @ update.flatten()):
            return [total]
    return [matrix.to(dtype) for matrix in (weight, *low_rank)]


def _linear(own: Any, held: list[Tensor], bias: Tensor | None, x: Tensor) -> Tensor:
    if x.dtype != held[0].dtype and not torch.is_autocast_enabled(x.device.type):  # Some routers run in fp32.
        return own(x)
    x = x.to(held[0].dtype)
    out = _product(x, held[0], bias)
    return out.add_(_product(_product(x, held[1]), held[2])) if held[1:] else out


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.is_mkldnn:
        return onednn_linear(x, weight, bias, None)
    if x.is_cpu and x.shape[:-1].numel() > 4:  # An emulated type is quick only while reading the weight is the cost.
        return nn.functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)
    return nn.functional.linear(x, weight, bias)
