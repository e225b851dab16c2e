"""Train a language model on the Hugging Face stack from a short recipe."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_ext.api import Run, load, train
    from hf_ext.recipe.fields import DataArguments, ModelArguments
    from hf_ext.system.errors import RunError, UserError
    from hf_ext.trainer import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainingArguments
    from hf_ext.trainer.sft import SFTConfig, SFTTrainer

__all__ = [
    "Run",
    "RunError",
    "UserError",
    "load",
    "train",
    "DataArguments",
    "ModelArguments",
    "SFTConfig",
    "SFTTrainer",
    "Seq2SeqTrainer",
    "Seq2SeqTrainingArguments",
    "Trainer",
    "TrainingArguments",
]

_HOMES = {
    **dict.fromkeys(["Run", "load", "train"], "api"),
    **dict.fromkeys(["RunError", "UserError"], "system.errors"),
    "DataArguments": "recipe.fields",
    "ModelArguments": "recipe.fields",
    "SFTConfig": "trainer.sft",
    "SFTTrainer": "trainer.sft",
    "Seq2SeqTrainer": "trainer",
    "Seq2SeqTrainingArguments": "trainer",
    "Trainer": "trainer",
    "TrainingArguments": "trainer",
}


def __getattr__(name: str) -> Any:
    # Importing torch and transformers takes seconds, so a name is loaded when it is first used.
    if name not in _HOMES:
        raise AttributeError(f"module 'hf_ext' has no attribute {name!r}")
    return getattr(import_module(f"hf_ext.{_HOMES[name]}"), name)
