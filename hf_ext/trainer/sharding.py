"""Keep a rank of ZeRO-3 or FSDP2 to its shard and the layers at work."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule

from hf_ext.engines.configs import limit_gathered
from hf_ext.engines.tensors import saved_tensors
from hf_ext.model.sharded import FSDP_SPLITS_INTEGERS, let_go_of_weights, quantized_layers, visible_to_fsdp
from hf_ext.system.attributes import replaced


class Sharding(transformers.Trainer):
    @property
    def bare_model(self) -> Any:
        """Without torch.compile's wrapper."""
        return getattr(self.model, "_orig_mod", self.model)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if self._is_zero3():
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_pack, _unpack))
            elif self.accelerator.is_fsdp2:
                load = partial(_load_known, state_dict.set_model_state_dict)
                stack.enter_context(replaced((state_dict, "set_model_state_dict", load)))
            return super().train(*args, **kwargs)

    def _is_zero3(self) -> bool:
        return self.is_deepspeed_enabled and self.accelerator.state.deepspeed_plugin.zero_stage == 3

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        accelerator, changes = self.accelerator, list[Any]()
        to_wrap = accelerator.is_fsdp2 and not isinstance(self.model, FSDPModule)
        if self._is_zero3():
            limit_gathered(accelerator.state.deepspeed_plugin.deepspeed_config, self.model)
            let_go_of_weights(self.model, self.args.device)
        elif to_wrap and FSDP_SPLITS_INTEGERS and quantized_layers(self.model):
            # Upstream wraps the model and loads a checkpoint into it in one call. The shards are due in between.
            changes.append((accelerator, "prepare", partial(self._wrap_quantized, accelerator.prepare)))
            changes.append((accelerator.state.fsdp_plugin, "cpu_ram_efficient_loading", False))
        with replaced(*changes):
            return super()._prepare_for_training(*args, **kwargs)

    def _wrap_quantized(self, prepare: Any, *objects: Any) -> Any:
        offload = isinstance(self.accelerator.state.fsdp_plugin.cpu_offload, CPUOffloadPolicy)
        with visible_to_fsdp(self.model, self.args.device, offload):
            return prepare(*objects)


def _load_known(load: Any, model: nn.Module, saved: dict[str, Any], *, options: Any = None) -> Any:
    """Loading an adapter fails on two things that its checkpoint may hold: tied rows' second name, and 4-bit scales."""
    if options and not options.strict:
        first_names = set({id(tensor): name for name, tensor in reversed(saved_tensors(model).items())}.values())
        saved = {name: value for name, value in saved.items() if name in first_names}
    return load(model, saved, options=options)


class _View(NamedTuple):
    weight: Any
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


def _pack(tensor: Tensor) -> Tensor | _View:
    """ZeRO-3 frees a weight by dropping its own reference, so a saved view, such as a transpose, would keep it."""
    weight = tensor if tensor._base is None else tensor._base
    if not (isinstance(weight, nn.Parameter) and hasattr(weight, "ds_id") and weight.dtype == tensor.dtype):
        return tensor.detach()
    return _View(weight, tensor.shape, tensor.stride(), int(tensor.storage_offset() - weight.storage_offset()))


def _unpack(saved: Tensor | _View) -> Tensor:
    from deepspeed.runtime.zero import GatheredParameters

    if not isinstance(saved, _View):
        return saved
    weight = saved.weight
    # It is at hand, unless the view was used outside the weight's own module.
    with GatheredParameters([weight], enabled=not weight.numel()):
        return weight.data.as_strided(saved.shape, saved.stride, weight.storage_offset() + saved.offset)
