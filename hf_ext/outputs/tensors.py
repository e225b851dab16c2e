"""Whole tensors out of a model that ZeRO-3 or FSDP2 has spread over ranks. Every rank makes the same calls."""

import re
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from hf_ext.errors import UserError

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
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # After an evaluation, some modules hold a gathered copy in the compute dtype.
    tensors = dict(model.named_parameters(remove_duplicate=False))
    for name, buffer in model.named_buffers(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        if attribute not in model.get_submodule(owner)._non_persistent_buffers_set:
            tensors[name] = buffer
    return {_WRAPPER_IN_NAME.sub("", name): tensor for name, tensor in tensors.items()}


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
