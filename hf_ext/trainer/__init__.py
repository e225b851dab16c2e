"""Drop-in subclasses of transformers' Trainer and TrainingArguments."""

from hf_ext.trainer.arguments import TrainingArguments
from hf_ext.trainer.checkpoints import SafeCheckpoints

__all__ = ["Trainer", "TrainingArguments"]


class Trainer(SafeCheckpoints):
    """transformers' Trainer on the fast step, with safe checkpoints."""

    plan = None
    saved_plan = None
    stock_reason = None
    tokens_trained = 0
