"""Drop-in subclasses of transformers' Trainer and TrainingArguments."""

import transformers

from hf_ext.trainer.arguments import Seq2SeqTrainingArguments, TrainingArguments
from hf_ext.trainer.evaluation import FastEvaluation
from hf_ext.trainer.loss_filter import LossFilter
from hf_ext.trainer.saving import SafeCheckpoints

__all__ = ["Seq2SeqTrainer", "Seq2SeqTrainingArguments", "Trainer", "TrainingArguments"]


class Trainer(LossFilter, FastEvaluation, SafeCheckpoints):
    """transformers' Trainer on the fast step, with the memory planner and safe checkpoints."""


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """The same for Seq2SeqTrainer. An encoder-decoder model takes the stock step."""
