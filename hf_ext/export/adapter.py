"""Gather, write and check a PEFT model's adapter."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.constants import EMBEDDING_LAYER_NAMES
from safetensors.torch import save_file
from transformers import PreTrainedConfig, PreTrainedModel

from hf_ext.engines.tensors import saved_tensors, unrounded_tensor, unwrap, whole_shape
from hf_ext.export import weights
from hf_ext.system.errors import RunError, UserError
from hf_ext.system.ranks import from_rank_zero


class Adapter:
    """The tensors of a model's adapters that their files must hold. Every rank constructs it and asks for them.

    One adapter, `top`, is written at the top of a folder, where loaders look. Any other gets a folder of its name.
    """

    def __init__(self, model: Any, *, for_checkpoint: bool = False) -> None:
        self.model = model
        tensors = saved_tensors(model)
        trained = {part for name, tensor in tensors.items() if tensor.requires_grad for part in name.split(".")}
        self.active = sorted(_active(model), key=lambda adapter: adapter not in trained)
        # Trainer resumes a PeftModel from PEFT's own layout.
        self.top = "default" if for_checkpoint and isinstance(model, PeftModel) else self.active[0]
        # PEFT picks from weightless stand-ins, so that the frozen base is never gathered.
        empty = {id(tensor): torch.empty(whole_shape(tensor), device="meta") for tensor in tensors.values()}
        stand_ins = {name: empty[id(tensor)] for name, tensor in tensors.items()}

        def names(with_embeddings: bool | str) -> list[str]:
            picked = {id(t) for file in self._files(stand_ins, with_embeddings).values() for t in file.values()}
            adapters = model.peft_config.keys()
            return [name for name in tensors if id(stand_ins[name]) in picked or adapters & name.split(".")]

        wanted = _needs_embeddings(model)
        chosen = names(wanted)
        # Ranks must gather the same tensors, even if the Hub answered only some of them.
        self.names, self.with_embeddings = from_rank_zero((chosen, bool(wanted) and chosen != names(False)))
        self.lost = [name for name in tensors.keys() - self.names if tensors[name].requires_grad]

    def whole_tensors(self) -> dict[str, torch.Tensor]:
        tensors = saved_tensors(self.model)
        return {name: unrounded_tensor(tensors[name]) for name in self.names}

    def sound_tensors(self) -> dict[str, torch.Tensor]:
        whole = self.whole_tensors()
        for name, tensor in whole.items():
            weights.require_sound(name, tensor)
        return whole

    def write(self, folder: Path, tensors: dict[str, torch.Tensor]) -> None:
        base = _base(self.model)
        for adapter, file in self._files(tensors, self.with_embeddings).items():
            config, home = copy.copy(self.model.peft_config[adapter]), self._home(folder, adapter)
            config.inference_mode = True
            config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", "") or None
            kind = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
            config.save_pretrained(str(home), auto_mapping_dict=None if config.task_type else kind)
            # safetensors refuses shared memory.
            own = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in file.items()}
            save_file(own, home / "adapter_model.safetensors", metadata={"format": "pt"})
        if fault := self.fault_in(folder, tensors):
            raise RunError(f"The adapter was not saved: read back, {fault}. Check the disk.")

    def fault_in(self, folder: Path, tensors: dict[str, torch.Tensor]) -> str | None:
        """Why `folder` does not hold this adapter, or None if it does."""
        for adapter, expected in self._files(tensors, self.with_embeddings).items():
            home = self._home(folder, adapter)
            if not (home / "adapter_config.json").exists():
                return "adapter_config.json is missing"
            if fault := weights.fault_in(home / "adapter_model.safetensors", expected):
                return fault
        return None

    def _home(self, folder: Path, adapter: str) -> Path:
        return folder if adapter == self.top else folder / adapter

    def _files(
        self, tensors: dict[str, torch.Tensor], with_embeddings: bool | str
    ) -> dict[str, dict[str, torch.Tensor]]:
        prefix = "" if isinstance(self.model, PeftModel) else "base_model.model."  # where a PeftModel has its base
        with _uncompiled(self.model):
            files = {
                adapter: get_peft_model_state_dict(self.model, tensors, adapter, save_embedding_layers=with_embeddings)
                for adapter in self.model.peft_config
            }
        return {adapter: {prefix + name: tensor for name, tensor in file.items()} for adapter, file in files.items()}


def find_adapter(model: Any, *, for_checkpoint: bool = False) -> Adapter | None:
    """That of a PeftModel, or one that transformers' `add_adapter` or `load_adapter` has put into the model itself."""
    injected = isinstance(model, PreTrainedModel) and getattr(model, "peft_config", None) and has_adapter_layers(model)
    adapter = Adapter(model, for_checkpoint=for_checkpoint) if isinstance(model, PeftModel) or injected else None
    if adapter and adapter.lost:
        raise UserError(
            f"{min(adapter.lost)} is trained but is no part of the adapter, so it would not be saved. "
            "Name its module in modules_to_save, or freeze it."
        )
    return adapter


def has_adapter_layers(model: Any) -> bool:
    return any(isinstance(module, BaseTunerLayer) for module in model.modules())


def _active(model: Any) -> list[str]:
    """PEFT's layers know which adapters act. A prompt adapter has no layers."""
    layer = next((module for module in model.modules() if isinstance(module, BaseTunerLayer)), model)
    return list(layer.active_adapters or model.peft_config)


def _base(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, PeftModel) else model


@contextmanager
def _uncompiled(model: Any) -> Iterator[None]:
    """PEFT finds tensors by the names of their modules, which torch.compile's wrapper around a layer changes."""
    compiled = {name: module for name, module in model.named_modules() if unwrap(module) is not module}
    for name in reversed(compiled):
        model.set_submodule(name, unwrap(compiled[name]))
    try:
        yield
    finally:
        for name, module in compiled.items():
            model.set_submodule(name, module)


def _needs_embeddings(model: Any) -> bool | str:
    """Whether the vocabulary has rows that neither the base nor the adapter's own token rows bring.

    PEFT's "auto" is the last resort: it asks the Hub for the base's size, and takes no answer to mean no change.
    """
    size, before = _vocabulary_sizes(model)
    rows = getattr(model.peft_config[_active(model)[0]], "trainable_token_indices", None) or []
    trained = set.intersection(*map(set, rows.values() if isinstance(rows, dict) else [rows]))
    if before is None:
        return False if size - 1 in trained else "auto"
    return size < before or not trained.issuperset(range(before, size))


def saves_embeddings(model: Any) -> bool | str:
    """What PEFT's "auto" would come to, where that is known without asking the Hub."""
    size, before = _vocabulary_sizes(model)
    tables = (module for name, module in model.named_modules() if name.rpartition(".")[2] in EMBEDDING_LAYER_NAMES)
    return "auto" if not before or any(isinstance(table, BaseTunerLayer) for table in tables) else size != before


def _vocabulary_sizes(model: Any) -> tuple[int, int | None]:
    """The model's, and its base's if that config is on this machine."""
    config, revision = getattr(_base(model), "config", None), model.peft_config[_active(model)[0]].revision
    size = 0
    if not isinstance(config, PreTrainedConfig):
        return size, None
    try:
        size = getattr(config.get_text_config(), "vocab_size", 0)  # a ValueError if there are several
        base = type(config).from_pretrained(config.name_or_path, revision=revision, local_files_only=True)
    except (OSError, ValueError):
        return size, None
    return size, getattr(base.get_text_config(), "vocab_size", 0)
