"""Drop-in subclasses of transformers' Trainer and TrainingArguments."""

from hf_ext.trainer.arguments import TrainingArguments
from hf_ext.trainer.checkpoints import SafeCheckpoints
from hf_ext.trainer.evaluation import FastEvaluation

__all__ = ["Trainer", "TrainingArguments"]


class Trainer(FastEvaluation, SafeCheckpoints):
    """transformers' Trainer on the fast step, with the memory planner and safe checkpoints."""
