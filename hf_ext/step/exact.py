"""Run a model in fp32 on its weights as they are stored, whatever the precision of training.

A 16-bit copy of a trained weight rounds small updates away, so a loss that is measured on such copies lags behind
the model that is saved. Nothing here holds more than one layer's worth of converted weights.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_ext.system.attributes import replaced

_NARROW = (torch.bfloat16, torch.float16)
_CONVERTED_AT_ONCE = 2**22  # weights


@contextmanager
def in_fp32(model: nn.Module, device: torch.device, rounded_to: torch.dtype | None = None) -> Iterator[None]:
    """For forward passes without gradients, which every rank makes alike.

    With `rounded_to`, the weights, and each sum of a layer and its adapter, are rounded as after loading in that type.
    """
    changes: list[tuple[Any, str, Any]] = []
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
                changes.append((module._get_fsdp_state(), "_mp_policy", MixedPrecisionPolicy()))  # for activations
            if type(module).__name__ in ("Linear4bit", "Linear8bitLt") and not isinstance(module, BaseTunerLayer):
                changes += [(module, "compute_dtype", torch.float32), (module, "forward", partial(_quantized, module))]
            if isinstance(module, TrainableTokensLayer):
                changes.append((module, "get_merged_weights", partial(_with_trained_rows, module)))
            if isinstance(module, ParamWrapper):
                changes.append((module, "_activate_lora", partial(_with_update, module, rounded_to)))
            if isinstance(module, PreTrainedModel) and "flash" in (module.config._attn_implementation or ""):
                kernel = "sdpa" if module._supports_sdpa else "eager"
                changes.append((module.config, "_attn_implementation_internal", kernel))
            if rounded_to and isinstance(module, BaseTunerLayer):
                for part in (module, module.get_base_layer()):
                    stack.enter_context(part.register_forward_hook(partial(_round_output, rounded_to)))
        for unit, weights in _weights_to_replace(model, rounded_to).items():
            stack.enter_context(unit.register_forward_pre_hook(partial(_show, weights, rounded_to)))
            stack.enter_context(unit.register_forward_hook(partial(_hide, weights), always_call=True))
        # Inner models share their config, and `replaced` takes each attribute once.
        stack.enter_context(replaced(*{(id(change[0]), change[1]): change for change in changes}.values()))
        if device.type == "cuda":
            # TF32 is several times as fast, and holds a 16-bit weight exactly. LoRA's matrices are the update itself.
            wide = any(
                p.dtype == torch.float32 and p.ndim > 1 and "lora_" not in n for n, p in model.named_parameters()
            )
            matmul = torch.backends.cuda.matmul
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "ieee" if wide else "tf32"
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), _Promoting(device.type):
            yield


def project(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """`x @ weight.T` into `out`. A weight of another type is converted in slices, since a head can take gigabytes."""
    if weight.dtype == x.dtype:
        return torch.mm(x, weight.t(), out=out)
    rows = max(1, _CONVERTED_AT_ONCE // weight.shape[1])
    for part, into in zip(weight.split(rows), out.split(rows, -1), strict=True):
        into.copy_(x @ part.to(x.dtype).t())
    return out


class _Promoting(TorchFunctionMode):
    """Keeps the activations in fp32, and converts each 16-bit tensor that meets them. `Tensor.type` still rounds."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        # Accelerate enters autocast inside the model's forward. Leaving it puts back what was set before.
        torch.set_autocast_enabled(self.kind, False)
        if func is nn.functional.embedding:
            return _widened(func(*args, **kwargs))
        if name in ("to", "type_as") and args[0].dtype == torch.float32 and args[0].ndim >= 3:
            # Some layers cast their [batch, tokens, width] input to the type of their weights.
            return args[0] if (result := func(*args, **kwargs)).dtype in _NARROW else result
        dtypes = {value.dtype for value in (*args, *kwargs.values()) if isinstance(value, Tensor)}
        mixed = torch.float32 in dtypes and not dtypes.isdisjoint(_NARROW)
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or "out" in kwargs
        if not mixed or writes or name in ("to", "type_as", "__set__") or str(func).startswith("bitsandbytes"):
            return func(*args, **kwargs)
        if func is nn.functional.linear and not kwargs and args[1].dtype in _NARROW:
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            out = project(x.float(), weight, x.new_empty(*x.shape[:-1], len(weight), dtype=torch.float32))
            return out if bias is None else out.add_(bias)
        return func(*map(_widened, args), **{key: _widened(value) for key, value in kwargs.items()})


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _NARROW else value


def _quantized(layer: Any, x: Tensor) -> Tensor:
    weight = dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
    return nn.functional.linear(x.float(), weight, layer.bias)


def _with_trained_rows(layer: Any, adapters: list[str]) -> Tensor:
    """PEFT's own table has the frozen one's type, which rounds them. The plan has room for this one's gradient."""
    table = layer.base_layer.weight.to(torch.float32, copy=True)
    for name in filter(layer.trainable_tokens_delta.__contains__, adapters):
        table[layer.token_indices[name]] = layer.trainable_tokens_delta[name].to(table)
    return table


@contextmanager
def _with_update(layer: Any, rounded_to: torch.dtype | None, adapters: list[str]) -> Iterator[None]:
    """PEFT adds the update of fused experts in the type of their weights, which rounds it away."""
    weight = layer.get_param().float()
    for name in filter(layer.lora_A.__contains__, adapters):
        weight = weight + layer.get_delta_weight(name)
    weight = weight.type(rounded_to).float() if rounded_to else weight
    with replaced((layer.get_base_layer(), layer.parameter_name, weight)):
        yield


def _round_output(dtype: torch.dtype, module: nn.Module, args: Any, output: Any) -> Any:
    return output.type(dtype).type(output.dtype) if isinstance(output, Tensor) else output


def _weights_to_replace(model: nn.Module, rounded_to: torch.dtype | None) -> dict[nn.Module, list[Any]]:
    """Those to round, and those that FSDP would gather in 16 bits, by the module during whose call they are read."""
    found = defaultdict(list)

    def visit(module: nn.Module, unit: nn.Module, rounds: bool) -> None:
        own = dict(module.named_parameters(recurse=False))
        # ZeRO-3 gathers a weight only for its own module, or for the wrapper that adds to it.
        gathers = isinstance(module, ParamWrapper) or any(hasattr(p, "ds_id") for p in own.values())
        if isinstance(module, FSDPModule | GradientCheckpointingLayer) or (
            gathers and not isinstance(unit, ParamWrapper)
        ):
            unit = module
        for name, weight in own.items():
            if weight.dtype == torch.float32 and (rounds or isinstance(weight, DTensor)):
                found[unit].append((module, name, weight, rounds))
        for name, child in module.named_children():
            visit(child, unit, rounds and not name.startswith("lora_"))  # PEFT loads those in fp32

    visit(model, model, rounded_to is not None)
    return found


def _show(weights: list[Any], dtype: torch.dtype | None, *_: Any) -> None:
    for module, name, weight, rounds in weights:
        if isinstance(weight, DTensor):
            weight = weight.to(weight.device_mesh.device_type).full_tensor()  # Shards may be offloaded.
        vars(module)[name] = weight.type(dtype) if rounds and not hasattr(weight, "quant_state") else weight


def _hide(weights: list[Any], *_: Any) -> None:
    for module, name, *_ in weights:
        vars(module).pop(name, None)
