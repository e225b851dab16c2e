"""Drop-in subclasses of transformers' Trainer and TrainingArguments."""

from hf_ext.trainer.arguments import TrainingArguments
from hf_ext.trainer.evaluation import FastEvaluation
from hf_ext.trainer.loss_filter import LossFilter
from hf_ext.trainer.saving import SafeCheckpoints

__all__ = ["Trainer", "TrainingArguments"]


class Trainer(LossFilter, FastEvaluation, SafeCheckpoints):
    """transformers' Trainer on the fast step, with the memory planner and safe checkpoints."""
