"""What trainable token rows, experts and DoRA need under ZeRO-3 and FSDP2, where PEFT's layers fall short."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import trainable_tokens
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.integrations import gather_params_ctx

from hf_ext.system.attributes import replaced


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
