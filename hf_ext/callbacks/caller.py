"""What a callback needs to know of the Trainer that calls it, and is not told."""

import inspect
from pathlib import Path
from typing import Any

from transformers import Trainer

from hf_ext.engines.tensors import unwrap
from hf_ext.export.adapter import Adapter, find_adapter
from hf_ext.system.console import say


def calling_trainer(state: Any) -> Any:
    """Events carry neither the trainer nor its trial or collator, so it is found on the stack. None if it is not."""
    frame = inspect.currentframe()
    while frame is not None:
        # Reading a frame's locals keeps a copy of them alive, so the training loop's, with its batch, is passed over.
        if frame.f_code.co_name == "train":
            owner = frame.f_locals.get("self")
            if isinstance(owner, Trainer) and owner.state is state:
                return owner
        frame = frame.f_back
    return None


def is_trial(state: Any) -> bool:
    """The state's own flag stays set in a run that resumes from a trial's checkpoint."""
    trainer = calling_trainer(state)
    return trainer._trial is not None if trainer else state.is_hyper_param_search


def output_dir(args: Any, state: Any) -> Path:
    """Where the checkpoints go. Each trial of a hyperparameter search has a folder of its own."""
    trainer = calling_trainer(state)
    return Path(trainer._get_output_dir(trainer._trial) if trainer else args.output_dir)


def tokenizer_of(state: Any, processing_class: Any) -> Any:
    """The one that Trainer saves: without one of its own, the collator's."""
    if processing_class is not None:
        return processing_class
    return getattr(getattr(calling_trainer(state), "data_collator", None), "tokenizer", None)


def adapter_of(model: Any, *, for_checkpoint: bool = False) -> Adapter | None:
    """Call before the first step: it refuses a model whose trained weights would not all be saved."""
    adapter = find_adapter(unwrap(model), for_checkpoint=for_checkpoint)
    if adapter and len(adapter.active) > 1:
        say(
            f"The adapters {', '.join(adapter.active)} act together. {adapter.active[0]} is saved at the top of the "
            "folder and each other in a folder of its name: load them all, and make them all active."
        )
    return adapter
