"""What an adapter with trainable token rows needs under ZeRO-3 and FSDP2, where PEFT's layer for them falls short."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.integrations import gather_params_ctx
from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config


@contextmanager
def as_if_unsharded(parameters: list[torch.nn.Parameter], zero3: Any) -> Iterator[None]:
    """Gather `parameters` and hide ZeRO-3 from PEFT, whose own way to copy token rows needs CUDA."""
    with gather_params_ctx(parameters, modifier_rank=None):
        unset_hf_deepspeed_config()
        try:
            yield
        finally:
            set_hf_deepspeed_config(zero3)


def gather_token_rows_together(adapted: Any) -> None:
    """The layer reads its children's weights without calling them, so ZeRO-3 must gather them when it is called."""
    from deepspeed import zero

    for layer in _token_layers(adapted):
        for parameter in layer.parameters():
            zero.register_external_parameter(layer, parameter)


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
