"""Whole tensors out of a model that ZeRO-3 or FSDP2 has spread over ranks. Every rank makes the same calls."""

import re
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from hf_ext.system.attributes import replaced
from hf_ext.system.errors import UserError

_WRAPPER_IN_NAME = re.compile(r"(_orig_mod|_checkpoint_wrapped_module)\.")


def unwrap(model: Any) -> Any:
    """The model inside torch.compile's wrapper."""
    if isinstance(model, FullyShardedDataParallel):
        raise UserError("hf_ext cannot gather weights under FSDP version 1. Set version 2 in fsdp_config.")
    return model._modules.get("_orig_mod", model)


def saved_tensors(model: Any) -> dict[str, torch.Tensor]:
    """The model's own parameters and persistent buffers, still sharded, under the names that a plain model has.

    Unlike `state_dict()`, this leaves out quantization state, and tied weights are one object.
    """
    _back_to_shards(model)
    tensors = dict(model.named_parameters(remove_duplicate=False))
    for name, buffer in model.named_buffers(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        if attribute not in model.get_submodule(owner)._non_persistent_buffers_set:
            tensors[name] = buffer
    return {_WRAPPER_IN_NAME.sub("", name): tensor for name, tensor in tensors.items()}


def _back_to_shards(model: Any) -> None:
    """After an evaluation, FSDP holds some copies in the compute type, and ZeRO-3 is fetching for a backward pass."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    for optimizer in {getattr(parameter, "_z3_optimizer", None) for parameter in model.parameters()} - {None}:
        optimizer.empty_partition_cache()  # type: ignore[union-attr]


def whole_shape(tensor: torch.Tensor) -> torch.Size:
    return getattr(tensor, "ds_shape", tensor.shape)


def whole_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """All of `tensor`, on the CPU."""
    if hasattr(tensor, "ds_id"):
        from deepspeed.runtime.zero import GatheredParameters

        with GatheredParameters([tensor]):
            return tensor.detach().to("cpu", copy=True)
    if isinstance(tensor, DTensor):
        return tensor.detach().to(tensor.device_mesh.device_type).full_tensor().cpu()  # Shards may be offloaded.
    return tensor.detach().cpu()


def unrounded_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """`whole_tensor`, but DeepSpeed's fp32 copy where it trains one."""
    whole = whole_tensor(tensor)
    if not _has_fp32_copy(tensor):
        return whole
    from deepspeed.utils import safe_get_full_fp32_param

    exact = safe_get_full_fp32_param(tensor).detach().to("cpu", torch.float32)
    # The copy knows nothing of a change that was made to the model itself.
    return exact.where(exact.to(whole.dtype) == whole, whole)


def as_saved(model: Any, device: torch.device, rounded: bool) -> AbstractContextManager[None]:
    """For `in_fp32`: give an adapter its `unrounded_tensor`s. If `rounded`, only those that PEFT loads in fp32."""
    _back_to_shards(model)
    changes, exact = [], {}
    for owner, module in model.named_modules() if getattr(model, "peft_config", None) else ():
        for name, weight in module.named_parameters(recurse=False):
            if _has_fp32_copy(weight) and (".lora_" in owner or not rounded):
                if weight not in exact:
                    exact[weight] = unrounded_tensor(weight).to(device)
                changes.append((module, name, exact[weight]))
    return replaced(*changes)


def _has_fp32_copy(tensor: torch.Tensor) -> bool:
    trained = tensor.requires_grad and (hasattr(tensor, "_z3_optimizer") or hasattr(tensor, "_hp_mapping"))
    return trained and tensor.dtype != torch.float32
