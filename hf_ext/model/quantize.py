"""bitsandbytes: QLoRA's base, and the library's habits that training must avoid."""

import importlib
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch.overrides import TorchFunctionMode
from transformers import BitsAndBytesConfig
from transformers.monkey_patching import register_patch_mapping, unregister_patch_mapping

from hf_ext.recipe.fields import ModelArguments

WEIGHTS_IN_CACHE = 2**16
EXPANDED = ("mxfp4", "fp8")  # No gradient passes through their kernels, so such a base is loaded in the compute type.


def stored_as(config: Any) -> str | None:
    """The method by which the checkpoint is quantized, if it is."""
    settings = getattr(config, "quantization_config", None)
    return settings.get("quant_method", "bitsandbytes") if settings else None


def quantizes_experts(model: ModelArguments, config: Any) -> bool:
    return model.finetune_type == "qlora" and model.bits == 4 and stored_as(config) in (None, *EXPANDED)


def quantization_config(model: ModelArguments, compute_dtype: torch.dtype) -> Any:
    import_bitsandbytes_offline()
    if model.bits == 8:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=model.quant_type,
        bnb_4bit_use_double_quant=model.double_quant,
        bnb_4bit_compute_dtype=compute_dtype,
    )


@contextmanager
def quantizable_layers(device: torch.device | None = None) -> Iterator[None]:
    """Load a model inside this if it is to be quantized. For one that goes to the host, `device` does the work."""
    # transformers quantizes no subclass of nn.Linear, and would leave Falcon whole.
    register_patch_mapping({"FalconLinear": torch.nn.Linear}, overwrite=True)
    try:
        with _QuickNF4() if device is None or device.type == "cpu" else _KernelsOn(device):
            yield
    finally:
        unregister_patch_mapping(["FalconLinear"])


class _KernelsOn(TorchFunctionMode):
    """Runs bitsandbytes' operators on `device`, and brings their results back to the host."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not str(func).startswith("bitsandbytes."):
            return func(*args, **(kwargs or {}))
        results = func(*send_to_device(args, self.device), **(kwargs or {}))
        return send_to_device(results, "cpu")


class _QuickNF4(TorchFunctionMode):
    """bitsandbytes' own NF4 codes and scales, bit for bit, without its binary search for each weight on a CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.bitsandbytes.quantize_4bit.default and not kwargs:
            weight, block, kind, storage = args
            if weight.is_cpu and (kind, storage) == ("nf4", torch.uint8) and weight.numel() % block == 0:
                return _nf4(weight.reshape(-1, block))
        return func(*args, **(kwargs or {}))


def _nf4(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    from bitsandbytes.functional import get_4bit_type

    levels = get_4bit_type("nf4", "cpu")
    bounds = ((levels[:-1] + levels[1:]) / 2).tolist()
    packed, scales = [], []
    for chunk in blocks.split(WEIGHTS_IN_CACHE // blocks.shape[1]):
        chunk = chunk.float()
        scales.append(chunk.abs().amax(1))
        scaled = (chunk * (1 / scales[-1].clamp(min=1e-38))[:, None]).flatten()
        # A weight's code is the number of bounds below it. Comparisons are vectorized only if they write floats.
        codes, above = torch.zeros_like(scaled), torch.empty_like(scaled)
        for bound in bounds:
            codes += torch.gt(scaled, bound, out=above)
        packed.append(codes[1::2].add(codes[::2], alpha=16).to(torch.uint8))
    return torch.cat(packed)[:, None], torch.cat(scales)


def keep_bias_in_fp32(layer: Any) -> None:
    """A quantized layer converts its bias in place, which would round a trained one. Let it see a converted copy."""
    if not type(layer).__module__.startswith("bitsandbytes."):
        return

    def show_copy(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        vars(layer).pop("bias", None)
        vars(layer)["bias"] = layer.bias.to(getattr(layer, "compute_dtype", None) or inputs[0].dtype)

    def drop_copy(layer: Any, *_: Any) -> None:
        vars(layer).pop("bias", None)

    layer.register_forward_pre_hook(show_copy)
    layer.register_forward_hook(drop_copy, always_call=True)


def keep_4bit_trainable(model: torch.nn.Module) -> None:
    """Unpack the 4-bit weights that inference has repacked, and let it repack no more.

    On CPUs with AVX512-BF16 a forward pass in evaluation mode does so, and no gradient passes through them afterwards.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
            _unpack(module.weight)


def _unpack(weight: Any) -> None:
    from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse

    state: Any = getattr(weight, "quant_state", None)
    if getattr(state, "packing_format_for_cpu", False):
        # Repacking has rounded the scales to bf16. Quantizing them again would lose more.
        state.original_nested = False
        weight.data, _ = _convert_weight_packed_for_cpu_inverse(weight.data, state)
    # bitsandbytes' inverse, which `state_dict()` also calls, leaves unquantized scales transposed.
    if state is not None and state.absmax.ndim == 2:
        state.absmax = state.absmax.t().flatten().float()


def import_bitsandbytes_offline() -> None:
    """Import it before PEFT or Accelerate does: its import asks the Hub for a kernel that only repacked weights use."""
    if "bitsandbytes" in sys.modules:
        return
    # `kernels` looks at LOCAL_KERNELS before the Hub. It finds nothing there, which bitsandbytes logs and accepts.
    nowhere = f"kernels-community/quantization-bitsandbytes={os.devnull}"
    os.environ["LOCAL_KERNELS"] = ":".join(filter(None, [nowhere, os.environ.get("LOCAL_KERNELS")]))
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    importlib.import_module("bitsandbytes")
