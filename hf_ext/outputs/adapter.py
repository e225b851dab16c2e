"""Gather, write and check a PEFT model's adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.constants import EMBEDDING_LAYER_NAMES
from transformers import PreTrainedConfig

from hf_ext.errors import RunError, UserError
from hf_ext.outputs import weights
from hf_ext.outputs.tensors import saved_tensors, unwrap, whole_shape, whole_tensor
from hf_ext.ranks import from_rank_zero


class Adapter:
    """The tensors of a PEFT model that its files must hold. Every rank constructs it and calls `gather`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        tensors = saved_tensors(model)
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
        if lost := [name for name in tensors.keys() - self.names if tensors[name].requires_grad]:
            raise UserError(
                f"{min(lost)} is trained but is no part of the adapter, so it would not be saved. "
                "Name its module in modules_to_save, or freeze it."
            )

    def gather(self) -> dict[str, torch.Tensor]:
        tensors = saved_tensors(self.model)
        whole = {name: whole_tensor(tensors[name]) for name in self.names}
        for name, tensor in whole.items():
            weights.require_sound(name, tensor)
        return whole

    def write(self, folder: Path, tensors: dict[str, torch.Tensor]) -> None:
        with _uncompiled(self.model):
            self.model.save_pretrained(str(folder), state_dict=tensors, save_embedding_layers=self.with_embeddings)
        (folder / "README.md").unlink()  # PEFT's blank card, which the Hub refuses for a local base.
        if fault := self.fault_in(folder, tensors):
            raise RunError(f"The adapter was not saved: read back, {fault}. Check the disk.")

    def fault_in(self, folder: Path, tensors: dict[str, torch.Tensor]) -> str | None:
        """Why `folder` does not hold this adapter, or None if it does."""
        for adapter, expected in self._files(tensors, self.with_embeddings).items():
            home = folder if adapter == "default" else folder / adapter
            if not (home / "adapter_config.json").exists():
                return "adapter_config.json is missing"
            if fault := weights.fault_in(home / "adapter_model.safetensors", expected):
                return fault
        return None

    def _files(
        self, tensors: dict[str, torch.Tensor], with_embeddings: bool | str
    ) -> dict[str, dict[str, torch.Tensor]]:
        with _uncompiled(self.model):
            return {
                adapter: get_peft_model_state_dict(self.model, tensors, adapter, save_embedding_layers=with_embeddings)
                for adapter in self.model.peft_config
            }


def find_adapter(model: Any) -> Adapter | None:
    return Adapter(model) if isinstance(model, PeftModel) else None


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
    rows = getattr(model.active_peft_config, "trainable_token_indices", None) or []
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
    config, revision = getattr(model.get_base_model(), "config", None), model.active_peft_config.revision
    size = 0
    if not isinstance(config, PreTrainedConfig):
        return size, None
    try:
        size = getattr(config.get_text_config(), "vocab_size", 0)  # a ValueError if there are several
        base = type(config).from_pretrained(config.name_or_path, revision=revision, local_files_only=True)
    except (OSError, ValueError):
        return size, None
    return size, getattr(base.get_text_config(), "vocab_size", 0)
