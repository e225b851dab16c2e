"""A model's parts by their kind: towers, experts, routers, and the layers that take no adapter or quantization."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

FEWEST_INPUTS = 8  # A layer with fewer holds mixing coefficients, which its owner clamps in place.


def towers(model: Any) -> list[str]:
    """What a wrapper holds beside its text model: the encoders of pictures and sound, and their projectors."""
    if model.config.get_text_config() is model.config:
        return []
    text = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}

    def beside(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children() if module not in text else ():
            if text.intersection(child.modules()):
                yield from beside(child, f"{prefix}{name}.")
            else:
                yield prefix + name

    return list(beside(model, ""))


def text_modules(model: Any) -> dict[str, nn.Module]:
    prefixes = tuple(f"{name}." for name in towers(model))
    return {name: module for name, module in model.named_modules() if not f"{name}.".startswith(prefixes)}


def drop_encoders(model: Any, names: list[str]) -> None:
    """Free those of these towers that text never passes through. It does pass through some projectors."""
    for name in names:
        if isinstance(model.get_submodule(name), PreTrainedModel):
            model.set_submodule(name, nn.Module())


def expert_weights(model: Any) -> list[str]:
    """The parameters that each hold one matrix for every expert of a layer."""
    return [
        f"{owner}.{name}"
        for owner, module in text_modules(model).items()
        for name, weight in module.named_parameters(recurse=False)
        if is_expert_stack(module, weight)
    ]


def is_expert_stack(module: nn.Module, weight: Any) -> bool:
    return "Experts" in type(module).__name__ and len(getattr(weight, "ds_shape", weight.shape)) == 3


def routers(model: Any) -> list[str]:
    """The modules that weigh a layer's experts."""
    return [
        f"{owner}.{name}"
        for owner, block in text_modules(model).items()
        if any("Experts" in type(child).__name__ or "expert" in name for name, child in block.named_children())
        for name, _ in block.named_children()
        if name in ("gate", "router") or name.endswith("expert_gate")
    ]


def left_alone(model: Any) -> list[str]:
    """The modules that get no adapter by default, and that QLoRA does not quantize."""
    found = [*towers(model), *routers(model)]
    for name, module in text_modules(model).items():
        if hasattr(module, "A_log") and hasattr(module, "D"):  # Mamba's kernels read these weights past their layers.
            found += [f"{name}.{part}" for part in ("out_proj", "x_proj", "dt_proj") if hasattr(module, part)]
        elif isinstance(module, nn.Linear) and module.in_features < FEWEST_INPUTS:
            found.append(name)
    return found


def linear_layers(model: Any) -> list[str]:
    """Those in which an adapter learns. An indexer only picks the keys to attend to, so it gets no gradient."""
    head, spared = model.get_output_embeddings(), tuple(f"{name}." for name in left_alone(model))
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
        if not f"{name}.".startswith(spared) and ".indexer." not in name
    ]
