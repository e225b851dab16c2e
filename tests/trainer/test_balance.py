"""The routers' balancing loss, however a step is cut."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers
import trl
from datasets import Dataset

import hf_ext
from tests.families import adapted, family
from tests.parity import Gradients, assert_same_steps, build, pad, ragged_rows, settings
from tests.tiny import tiny_tokenizer


def mixture(**changes):
    model = family("Qwen3-MoE", router_aux_loss_coef=0.5, **changes)
    for layer in model.model.layers:
        torch.nn.init.normal_(layer.mlp.gate.weight, std=0.3)
    return model


class Cut(transformers.TrainerCallback):
    def __init__(self, trainer, tokens):
        self.trainer, self.tokens = trainer, tokens

    def on_train_begin(self, *args, **kwargs):
        self.trainer._planner.flat.follow(replace(self.trainer.plan, token_budget=self.tokens))


def compare(ours, stock, tokens):
    ours.add_callback(Cut(ours, tokens))
    ours.train(), stock.train()
    assert ours.plan.grouped_experts
    assert_same_steps(ours, stock)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)


# A step in one micro-batch, a batch in each, and batches that are cut.
@pytest.mark.parametrize("tokens", [4096, 256, 64])
def test_trainer_has_stocks_term_for_each_batch(tokens, tmp_path):
    model = mixture(output_router_logits=True)
    compare(*(build(library, model, tmp_path) for library in (hf_ext, transformers)), tokens)


@pytest.mark.parametrize("tokens", [4096, 64])
def test_sft_trainer_has_trls_term_and_logs_it(tokens, tmp_path):
    model, rows, trainers = (
        adapted(mixture()),
        Dataset.from_list([r for r in ragged_rows() if max(r["labels"]) > 0]),
        [],
    )
    for library in (hf_ext, trl):
        args = library.SFTConfig(**settings(tmp_path, bf16=False, activation_checkpointing=False))
        trainers.append(library.SFTTrainer(copy.deepcopy(model), args, pad, rows, rows, tiny_tokenizer()))
        trainers[-1].gradients = Gradients()
        trainers[-1].add_callback(trainers[-1].gradients)
    compare(*trainers, tokens)
    ours, stock = ([entry["aux_loss"] for entry in each.state.log_history if "loss" in entry] for each in trainers)
    assert ours == pytest.approx(stock, rel=1e-5)


@pytest.mark.parametrize("tokens", [4096, 64])
def test_a_recipes_term_is_that_of_the_whole_step(tokens, tmp_path):
    model = mixture(output_router_logits=True)
    rows = [row for row in ragged_rows(12) if max(row["labels"]) > 0]
    ours = build(hf_ext, model, tmp_path, rows, per_device_eval_batch_size=11)
    ours.token_weighted = True
    whole = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "per_device_eval_batch_size": 11}
    compare(ours, build(transformers, model, tmp_path, rows, **whole), tokens)
