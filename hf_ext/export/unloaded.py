"""The tensors of a base's files that its class does not load, such as the layers for multi-token prediction."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.modeling_utils import load_state_dict

from hf_ext.export.base_files import own_config
from hf_ext.model.download import weights_in
from hf_ext.system.console import say


def unloaded_tensors(
    model: Any, loaded: dict[str, Any], base: Path | None, dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    """Those of the base's files that its class does not load, such as the layers for multi-token prediction.

    They keep the base's own names and form. Those in FP8 are expanded to `dtype`, like all the others.
    """
    files = weights_in(base) if base else []
    if base and not files:
        say(f"The weights in {base} are gone, so any that {type(model).__name__} does not load are left out.")
    if not base or not (config := own_config(model, base)):
        return
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    owners = {_owner(name) for name in loaded} if "quantization_config" in config else set()

    def is_loaded(stored: str) -> bool:
        ways: Any = ((renamings, converters), ([], []))
        names = [rename_source_key(stored, *way, model.base_model_prefix, loaded)[0] for way in ways]
        return any(name in loaded or _owner(name) in owners for name in names)  # A scale goes with its weight.

    found: dict[str, torch.Tensor] = {}
    for file in files:
        if names := [name for name in load_state_dict(file, "meta") if not is_loaded(name)]:
            mapped = load_state_dict(file)
            found |= {name: mapped[name] for name in names}
    for name, tensor in found.items():
        if (scales := found.get(f"{name}_scale_inv")) is not None:
            yield name, Fp8Dequantize(None)._dequantize_one(tensor, scales, dtype)
        elif not name.endswith(("_scale_inv", ".activation_scale")):
            yield name, tensor


def _owner(name: str) -> str:
    return re.sub(r"\.weight\..*", ".weight", name).rpartition(".")[0]
