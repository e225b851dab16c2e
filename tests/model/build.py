"""What the model tests share: a model folder, and hf_ext's loading of it."""

import torch
from transformers import Trainer, TrainingArguments

from hf_ext.model.build import load_model
from hf_ext.model.pretrained import load_tokenizer
from hf_ext.recipe.fields import ModelArguments
from tests.tiny import tiny_tokenizer

IDS = torch.tensor([[1, 40, 41, 42, 43, 44, 2]])


def saved(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def arguments(folder="unused", **settings):
    return TrainingArguments(str(folder), use_cpu=True, save_strategy="no", disable_tqdm=True, **settings)


def load(folder, *, bf16=False, stop=(), **settings):
    recipe = ModelArguments(model_name_or_path=str(folder), **settings)
    tokenizer = load_tokenizer(recipe)
    return load_model(recipe, tokenizer, arguments(bf16=bf16), stop_token_ids=stop), tokenizer


def train(model, folder, ids=IDS, **settings):
    """A few steps of stock Trainer on one row."""
    args = arguments(folder, **{"max_steps": 2, "learning_rate": 1e-2, "lr_scheduler_type": "constant", **settings})
    trainer = Trainer(model, args, train_dataset=[{"input_ids": ids[0], "labels": ids[0]}])
    trainer.train()
    return trainer


def logits(model, ids=IDS):
    with torch.no_grad():
        return model.eval()(input_ids=ids).logits
