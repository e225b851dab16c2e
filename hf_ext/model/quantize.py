"""bitsandbytes: QLoRA's base, and two of the library's habits that training must avoid."""

import importlib
import logging
import os
import sys
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from hf_ext.recipe.arguments import ModelArguments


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


def keep_4bit_trainable(model: torch.nn.Module) -> None:
    """Call this before any forward pass in evaluation mode.

    On CPUs with AVX512-BF16 such a pass repacks each 4-bit weight for inference, and later gradients are wrong.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def import_bitsandbytes_offline() -> None:
    """Import it before PEFT or Accelerate does: its import asks the Hub for a kernel that only repacked weights use."""
    if "bitsandbytes" in sys.modules:
        return
    # `kernels` looks at LOCAL_KERNELS before the Hub. It finds nothing there, which bitsandbytes logs and accepts.
    nowhere = f"kernels-community/quantization-bitsandbytes={os.devnull}"
    os.environ["LOCAL_KERNELS"] = ":".join(filter(None, [nowhere, os.environ.get("LOCAL_KERNELS")]))
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    importlib.import_module("bitsandbytes")
