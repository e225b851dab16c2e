"""Train a language model on the Hugging Face stack from a short recipe."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_ext.api import Run, load, train  # noqa: F401
    from hf_ext.recipe.fields import DataArguments, ModelArguments  # noqa: F401
    from hf_ext.system.errors import RunError, UserError  # noqa: F401
    from hf_ext.trainer import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainingArguments  # noqa: F401
    from hf_ext.trainer.dpo import DPOConfig, DPOTrainer  # noqa: F401
    from hf_ext.trainer.grpo import GRPOConfig, GRPOTrainer  # noqa: F401
    from hf_ext.trainer.kto import KTOConfig, KTOTrainer  # noqa: F401
    from hf_ext.trainer.sft import SFTConfig, SFTTrainer  # noqa: F401

_HOMES = {
    **dict.fromkeys(["Run", "load", "train"], "api"),
    **dict.fromkeys(["DataArguments", "ModelArguments"], "recipe.fields"),
    **dict.fromkeys(["RunError", "UserError"], "system.errors"),
    **dict.fromkeys(["Seq2SeqTrainer", "Seq2SeqTrainingArguments", "Trainer", "TrainingArguments"], "trainer"),
    **dict.fromkeys(["SFTConfig", "SFTTrainer"], "trainer.sft"),
    **dict.fromkeys(["DPOConfig", "DPOTrainer"], "trainer.dpo"),
    **dict.fromkeys(["KTOConfig", "KTOTrainer"], "trainer.kto"),
    **dict.fromkeys(["GRPOConfig", "GRPOTrainer"], "trainer.grpo"),
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # Importing torch and transformers takes seconds, so a name is loaded when it is first used.
    if name not in _HOMES:
        raise AttributeError(f"module 'hf_ext' has no attribute {name!r}")
    return getattr(import_module(f"hf_ext.{_HOMES[name]}"), name)
