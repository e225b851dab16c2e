"""Train the same model on the same rows under two trainers, and record each step's loss and gradient."""

import copy

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import hf_ext
from tests.tiny import VOCAB


def ragged_rows(count=11, seed=0):
    """Unequal lengths, masked prompts and endings, two nested shared prefixes, and one row without labels."""
    rng = np.random.default_rng(seed)
    system = rng.integers(3, VOCAB, 40).tolist()
    rows = []
    for number in range(count):
        ids = system[: (0, 20, 40)[number % 3]] + rng.integers(3, VOCAB, rng.choice([4, 9, 30, 150])).tolist()
        labels = np.array(ids)
        labels[: rng.integers(0, len(ids) - 2)] = -100
        labels[len(ids) - number % 2 :] = -100
        rows.append({"input_ids": ids, "labels": [-100] * len(ids) if number == 2 else labels.tolist()})
    return rows


def pad(rows, side="right"):
    def stack(lists, value):
        tensors = [torch.tensor(values) for values in lists]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)

    return {
        "input_ids": stack([row["input_ids"] for row in rows], 0),
        "attention_mask": stack([[1] * len(row["input_ids"]) for row in rows], 0),
        "labels": stack([row["labels"] for row in rows], -100),
    }


def with_lora(model, **settings):
    """Both matrices start away from zero, so that both have a gradient."""
    settings = {"r": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM", **settings}
    model = get_peft_model(model, LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return model


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.steps.append({n: p.grad.float().cpu().clone() for n, p in model.named_parameters() if p.grad is not None})


def settings(folder, **changes):
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.05,
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "remove_unused_columns": False,
        **changes,
    }


def build(library, model, folder, rows=None, collator=pad, trainer=None, options=None, **changes):
    """`library` is transformers or hf_ext. The model is copied."""
    rows = ragged_rows() if rows is None else rows
    built = (trainer or library.Trainer)(
        model=copy.deepcopy(model),
        args=library.TrainingArguments(**settings(folder, **changes)),
        data_collator=collator,
        train_dataset=rows,
        eval_dataset=rows,
        **(options or {}),
    )
    built.gradients = Gradients()
    built.add_callback(built.gradients)
    return built


def train(*args, **kwargs):
    trainer = build(*args, **kwargs)
    trainer.train()
    return trainer


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def assert_same_steps(ours, stock, tolerance=1e-4):
    assert losses(ours) == pytest.approx(losses(stock), rel=tolerance)
    assert stock.gradients.steps
    for found, expected in zip(ours.gradients.steps, stock.gradients.steps, strict=True):
        assert found.keys() == expected.keys()
        whole = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
        assert whole > 0
        for name, gradient in expected.items():
            # Some gradients, such as a key bias's, are zero but for rounding.
            assert (found[name] - gradient).norm() <= tolerance * (gradient.norm() + whole / 100), name


def assert_parity(model, folder, tolerance=1e-4, ours=None, **changes):
    """Train under stock Trainer and under ours, compare, and return ours."""
    stock = train(transformers, model, folder, **changes)
    trainer = train(hf_ext, model, folder, **{**changes, **(ours or {})})
    assert_same_steps(trainer, stock, tolerance)
    return trainer


def relative_error(found, expected):
    return ((found.double().cpu() - expected.double().cpu()).norm() / expected.double().norm().cpu()).item()


def quantized(model, folder, device="cpu", dtype=torch.float32, **settings):
    model.save_pretrained(folder)
    settings = settings or {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": dtype,
    }
    config = transformers.BitsAndBytesConfig(**settings)
    return type(model).from_pretrained(
        folder, quantization_config=config, dtype=dtype, device_map={"": device}, use_kernels=False
    )


class BeforeSecondStep(transformers.TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 1:
            self.action()
