"""Write a whole model shard by shard, and check files against the tensors that they should hold."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers.core_model_loading import revert_weight_conversion

from hf_ext.engines.tensors import saved_tensors
from hf_ext.export.unloaded import unloaded_tensors
from hf_ext.system.errors import RunError

SHARD_BYTES = 5 * 10**9


def fault_in(path: Path, expected: dict[str, torch.Tensor]) -> str | None:
    """Why the file does not hold exactly these values, or None if it does."""
    try:
        found = load_file(path)
    except (OSError, SafetensorError) as error:
        return f"{path.name} cannot be read ({error})"
    for name, tensor in expected.items():
        if name not in found or not torch.equal(found[name].to(tensor.dtype), tensor):
            return f"{path.name} does not hold the model's {name}"
    return None


def require_sound(name: str, tensor: torch.Tensor) -> None:
    if tensor.numel() == 0:
        raise RunError(f"The model was not saved: {name} is empty, as if it were still sharded over ranks.")
    if tensor.ndim == 0 and tensor.isinf():  # a bound for clipping that is switched off
        return
    # The extremes show a NaN or an infinity without a mask the size of the tensor.
    if tensor.is_floating_point() and not torch.stack(tensor.aminmax()).isfinite().all():
        raise RunError(f"The model was not saved: {name} is not finite. Go back to a checkpoint, at a lower LR.")


def stored_tensors(model: Any) -> dict[str, torch.Tensor]:
    """What a model's files hold: of tied weights, only the one that loaders tie the others to."""
    tensors = saved_tensors(model)
    if is_tied(model):
        for name, source in model.all_tied_weights_keys.items():
            if name != source and name in tensors and tensors[name] is tensors.get(source):
                del tensors[name]
    return tensors


def write_weights(
    model: Any,
    tensors: Iterable[tuple[str, torch.Tensor]],
    folder: Path,
    base: Path | None,
    dtype: torch.dtype,
    room: int | None = None,
) -> None:
    """Write `tensors` in transformers' layout, holding one shard of them at a time, of at most `room` bytes.

    Whatever else the files in `base` hold goes along. `dtype` is that of the result.
    """
    # Back to the names and layout of the published checkpoints, which other tools read too.
    own = (item for block in _in_blocks(tensors) for item in revert_weight_conversion(model, block).items())
    others = unloaded_tensors(model, saved_tensors(model), base, dtype)
    shards: list[tuple[Path, list[str]]] = []
    total_size = 0
    for shard in _in_shards(chain(own, others), min(SHARD_BYTES, room or SHARD_BYTES)):
        path = folder / f"{len(shards)}.safetensors"
        save_file(shard, path, metadata={"format": "pt"})
        if fault := fault_in(path, shard):
            raise RunError(f"The model was not saved: read back, {fault}. Check the disk.")
        shards.append((path, list(shard)))
        total_size += sum(tensor.nbytes for tensor in shard.values())
    if len(shards) == 1:
        shards[0][0].rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, (path, names) in enumerate(shards, 1):
        file = path.rename(folder / f"model-{number:05}-of-{len(shards):05}.safetensors")
        weight_map |= dict.fromkeys(names, file.name)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def is_tied(model: Any) -> bool:
    """Whether the config's tying still describes the model."""
    head = model.get_output_embeddings()
    return head is None or head.weight is model.get_input_embeddings().weight


def _in_shards(tensors: Iterable[tuple[str, torch.Tensor]], size: int) -> Iterator[dict[str, torch.Tensor]]:
    """Each shard is emptied when the next is asked for."""
    shard: dict[str, torch.Tensor] = {}
    held = 0
    for name, tensor in tensors:
        if shard and held + tensor.nbytes > size:
            yield shard
            shard.clear()
            held = 0
        shard[name] = tensor.clone(memory_format=torch.contiguous_format)  # safetensors refuses shared memory.
        held += tensor.nbytes
    yield shard


def _in_blocks(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    """The tensors of one layer at a time: a conversion may join several of them, as a fused QKV does."""

    def checked_layer(item: tuple[str, torch.Tensor]) -> str:
        require_sound(*item)
        numbered = re.match(r".*?\.\d+\.", item[0])
        return numbered[0] if numbered else item[0]

    return (dict(block) for _, block in groupby(tensors, checked_layer))
