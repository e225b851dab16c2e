"""What a bitsandbytes base and PEFT's layers need under ZeRO-3 and FSDP2.

Left to themselves, transformers loads such a base whole, Accelerate keeps it from FSDP, and bitsandbytes holds on to
every weight that ZeRO-3 has gathered for it. Here only its scales stay whole on each rank.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from peft.tuners import trainable_tokens
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.integrations import gather_params_ctx
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config

from hf_ext.system.attributes import replaced

FSDP_SPLITS_INTEGERS = torch.__version__ >= "2.12"  # Earlier releases refuse such a weight, so there it stays whole.


def quantized_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if _is_quantized(module._parameters.get("weight"))]


def _is_quantized(weight: Any) -> bool:
    return type(weight).__name__ in ("Params4bit", "Int8Params") and not getattr(weight, "has_fp16_weights", False)


@contextmanager
def splitting(zero3: Any, at_once: bool) -> Iterator[None]:
    """Load a model onto the host inside this. With `at_once`, a rank keeps only its part of each quantized weight.

    `zero3` is DeepSpeed's config, or None under FSDP.
    """
    partitioned: list[Any] = []

    def split(layer: Any, name: str, weight: Any) -> None:
        if not isinstance(layer, nn.Linear) or not _is_quantized(weight) or weight.is_meta:
            return
        if hasattr(weight, "CB"):
            weight.CB = None if at_once else weight.CB  # a second name for the whole weight
        else:  # An engine would convert codes that are stored as floats.
            weight.data = weight.data.view(torch.uint8)
            weight.quant_storage = layer.quant_storage = torch.uint8
        if at_once and zero3:
            _partition([weight], partitioned, zero3)
            partitioned.append(weight)
        elif at_once:
            # FSDP's own cut: equal parts, of which the last may be short or empty.
            layer.whole_shape, rows = weight.shape, -(-len(weight) // dist.get_world_size())
            weight.data = weight.data[dist.get_rank() * rows :][:rows].clone()

    # Seeing ZeRO-3, transformers refuses the host as the place to load to, and reserves the whole model on the device.
    unset_hf_deepspeed_config()
    try:
        with nn.modules.module.register_module_parameter_registration_hook(split):
            yield
    finally:
        if zero3:
            set_hf_deepspeed_config(zero3)


def hand_to_zero3(model: nn.Module, zero3: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Finish a model from `splitting`. DeepSpeed neither converts nor moves one that is split already."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    let_go_of_weights(model, device)
    _partition(list(model.parameters()), [p for p in model.parameters() if hasattr(p, "ds_id")], zero3)


def _partition(parameters: list[Any], partitioned: list[Any], zero3: Any) -> None:
    """Each passes through the device alone."""
    from deepspeed import zero

    if partitioned:
        partitioned[0].convert_to_zero_parameters(parameters)
    else:
        zero.Init(module=nn.ParameterList(parameters), config_dict_or_path=zero3.config)


def let_go_of_weights(model: nn.Module, device: torch.device) -> None:
    """Make the quantized layers read their weights anew in each pass. Like the engine's own hooks, this lasts."""
    for layer in quantized_layers(model):
        if hasattr(layer.weight, "CB"):
            scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
            layer.state.SCB = layer.weight.SCB = scales.to(device)
            layer.state.CB = layer.weight.CB = None
        else:
            layer.quant_state = layer.weight.quant_state
            layer.quant_state.to(device)
        layer.forward = partial(_forward, layer)


@contextmanager
def visible_to_fsdp(model: nn.Module, device: torch.device, offload: bool) -> Iterator[None]:
    """Wrap the model in FSDP2 inside this, which then takes the quantized weights for plain integers."""
    let_go_of_weights(model, device)
    parts = {}
    for layer in quantized_layers(model):
        data = layer.weight.data
        if data.is_floating_point():  # Accelerate splits these itself.
            continue
        if shape := vars(layer).pop("whole_shape", None):
            parts[layer], data = data, torch.empty(shape, dtype=data.dtype, device="meta")
        layer.weight = nn.Parameter(data, requires_grad=False)
        layer.register_forward_pre_hook(_show_as_quantized)
        layer.register_state_dict_post_hook(_without_scales)
    yield
    while parts:
        layer, part = parts.popitem()
        empty = layer.weight
        shard = DTensor.from_local(part, empty.device_mesh, empty.placements, shape=empty.shape, stride=empty.stride())
        layer.weight = nn.Parameter(shard.cpu() if offload else shard, requires_grad=False)


def _show_as_quantized(layer: Any, _: Any) -> None:
    """FSDP has just put a plain parameter here. This one shares its memory, and goes when FSDP frees that."""
    from bitsandbytes.nn import Int8Params, Params4bit

    if hasattr(layer, "state"):
        layer.weight = Int8Params(layer.weight.data, requires_grad=False, SCB=layer.state.SCB)
    else:
        layer.weight = Params4bit(layer.weight.data, quant_state=layer.quant_state, bnb_quantized=True)


def _without_scales(layer: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """FSDP's checkpoints fail on a key that names no attribute."""
    for name in ("SCB", "weight_format"):
        state.pop(prefix + name, None)


def _forward(layer: Any, x: Tensor) -> Tensor:
    return _Product.apply(x, layer.bias, layer)


class _Product(torch.autograd.Function):
    """bitsandbytes' own forward pass. The engine gathers the weight again for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: Any) -> Tensor:
        ctx.layer, ctx.dtype = layer, getattr(layer, "compute_dtype", None) or x.dtype
        with replaced(*([(layer.state, "CB", layer.weight.data)] if hasattr(layer, "state") else [])):
            return type(layer).forward(layer, x.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from bitsandbytes.functional import dequantize_4bit

        layer, codes = ctx.layer, ctx.layer.weight.data
        if hasattr(layer, "state"):
            weight = codes.to(ctx.dtype).mul_(layer.state.SCB[:, None] / 127)
        else:
            weight = dequantize_4bit(codes, layer.quant_state).to(ctx.dtype)
        grad_bias = grad.reshape(-1, len(weight)).sum(0, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        return grad.to(ctx.dtype) @ weight, grad_bias, None


@contextmanager
def token_rows_at_hand(tables: list[torch.nn.Module]) -> Iterator[None]:
    """Gather `tables`, and hide ZeRO-3 from PEFT's layer for token rows, whose own way to copy them needs CUDA."""
    unsharded = replaced((trainable_tokens.layer, "check_deepspeed_zero3_enabled", lambda: False))
    with gather_params_ctx([table.weight for table in tables], modifier_rank=None), unsharded:
        yield


def gather_what_layers_read(adapted: Any) -> None:
    """Some layers read the weights of others without calling them, so ZeRO-3 must gather those for the reader."""
    from deepspeed import zero

    readers = {layer: layer for layer in _token_layers(adapted)}
    readers |= {layer: layer for layer in adapted.modules() if isinstance(layer, ParamWrapper)}
    for layer in adapted.modules():
        for dora in layer.lora_magnitude_vector.values() if isinstance(layer, LoraLayer) else ():
            readers[dora] = layer
            # On a CPU, DoRA replaces a quantized weight with a copy that ZeRO-3 does not know, and then calls lora_A.
            for down in layer.lora_A.values():
                down.register_forward_pre_hook(partial(_put_back, layer.base_layer, layer.base_layer.weight))
    for reader, owner in readers.items():
        for parameter in owner.parameters():
            zero.register_external_parameter(reader, parameter)


def _put_back(layer: Any, weight: torch.nn.Parameter, *_: Any) -> None:
    layer.weight = weight


def shard_token_rows(adapted: Any, compute: torch.dtype, offload: bool) -> None:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    layers = _token_layers(adapted)
    for originals in (layer.trainable_tokens_original for layer in layers):
        # Rank 0 hands out no buffers. These are read only to undo a merge, which never happens in training.
        for name, rows in list(originals.items()):
            if rows.is_meta:
                originals[name] = torch.zeros_like(rows, device="cpu")
    if any(layer.tied_adapter for layer in layers):
        # Accelerate does not see that the two are tied, and would put one matrix into two units.
        fully_shard(
            [adapted.get_input_embeddings(), adapted.get_output_embeddings()],
            reshard_after_forward=False,
            mp_policy=MixedPrecisionPolicy(param_dtype=compute),
            offload_policy=CPUOffloadPolicy() if offload else OffloadPolicy(),
        )


def _token_layers(adapted: Any) -> list[Any]:
    return [module for module in adapted.modules() if isinstance(module, TrainableTokensLayer)]
