"""Train the same model on the same preferences or answers under TRL's trainer and under ours."""

import copy
import random

import datasets
import pytest
import torch
import trl
from peft import LoraConfig

import hf_ext
from hf_ext.engines import deepspeed_file
from hf_ext.engines.configs import allow_fsdp_on_cpu
from tests.engines.jobs import engine_of
from tests.parity import Gradients, assert_same_steps, settings
from tests.tiny import WORDS, tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def sentences(count, lengths, seed):
    rng = random.Random(seed)
    return [" " + " ".join(rng.choices(WORDS, k=rng.choice(lengths))) for _ in range(count)]


def rows_for(kind, count=7, answers=(1, 4, 30)):
    """Prompts too short and long enough to share, answers of unequal lengths, and a last batch that is not full."""
    prompts, first, second = (
        sentences(count, (3, 25, 60), 0),
        sentences(count, answers, 1),
        sentences(count, answers, 2),
    )
    columns = {
        "DPO": {"chosen": first, "rejected": second},
        "KTO": {"completion": first, "label": [number % 3 != 0 for number in range(count)]},
        "GRPO": {},
    }
    return datasets.Dataset.from_dict({"prompt": prompts, **columns[kind]})


def varied_reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def fixed_answers(prompt_ids, images, num_generations):
    """They depend on the prompt and on the place in its group alone. Some end, and some are cut."""
    answers = []
    for number, ids in enumerate(prompt_ids):
        rng = random.Random(sum(ids) + number % num_generations)
        answers.append([*rng.choices(range(3, 300), k=rng.choice([1, 5, 11])), rng.choice([2, 2, 9])])
    return answers, None, None


def build(library, kind, model, folder, rows=None, options=None, sampled=False, trainer=None, **changes):
    """`library` is trl or hf_ext. The model is copied, and in full tuning its reference is another random model."""
    options, model = dict(options or {}), copy.deepcopy(model)
    defaults = {"bf16": False, "gradient_checkpointing": False} if library is trl else {"bf16": False}
    if kind == "GRPO":
        defaults |= {"num_generations": 4, "max_completion_length": 12, "gradient_accumulation_steps": 4}
        defaults |= {"per_device_eval_batch_size": 4, "max_steps": 2}
        options.setdefault("reward_funcs", varied_reward)
    elif not hasattr(model, "peft_config") and "peft_config" not in options:
        options.setdefault("ref_model", nearby(model))
    rows = rows_for(kind) if rows is None else rows
    args = getattr(library, f"{kind}Config")(**settings(folder, **defaults | changes))
    built = (trainer or getattr(library, f"{kind}Trainer"))(
        model, args=args, train_dataset=rows, eval_dataset=rows, processing_class=TOKENIZER, **options
    )
    if kind == "GRPO" and not sampled:
        built._generate_single_turn = fixed_answers
    built.gradients = Gradients()
    built.add_callback(built.gradients)
    return built


def nearby(model):
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for parameter in other.parameters():
        parameter.data += 0.01 * torch.randn(parameter.shape, generator=generator)
    return other


def train(*args, **kwargs):
    trainer = build(*args, **kwargs)
    trainer.train()
    return trainer


def figures(trainer):
    timings = ("time", "_per_second")
    return [{k: v for k, v in entry.items() if not k.endswith(timings)} for entry in trainer.state.log_history]


def assert_same_logs(ours, stock):
    for found, expected in zip(figures(ours), figures(stock), strict=True):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-4), (found, expected)


def assert_parity(kind, model, folder, ours=None, fast=True, **changes):
    stock = train(trl, kind, model, folder, **changes)
    trainer = train(hf_ext, kind, model, folder, **changes | (ours or {}))
    assert (trainer.plan is not None) == fast, trainer.stock_reason
    assert_same_logs(trainer, stock)
    trainer.state.log_history = stock.state.log_history = []  # GRPO's loss can be 0, which has no relative error.
    assert_same_steps(trainer, stock)
    return trainer


def in_ranks(folder, base, engine, kind, lora):
    """Three steps, the last two again after a resume. Two ranks of an `engine` get the rows that one process gets."""
    changes = {"per_device_train_batch_size": 2 if engine else 4, "max_steps": 3, "max_grad_norm": 1e3}
    changes |= {"save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch", "adam_epsilon": 1.0}
    if engine == "fsdp":
        changes["fsdp"] = True
        allow_fsdp_on_cpu(changes)
    elif engine and engine != "ddp":
        changes["deepspeed"] = deepspeed_file(engine)
    if kind == "GRPO":
        changes |= {"beta": 0.1, "num_iterations": 2, "top_k": 1, "shuffle_dataset": False}
    else:
        changes["train_sampling_strategy"] = "sequential"
    rows = rows_for(kind, 16 if kind == "GRPO" else 8)
    if kind != "GRPO":  # TRL would pair KTO's rows within each rank's batch.
        ids = {name: TOKENIZER(list(rows[name])).input_ids for name in rows.column_names if name != "label"}
        columns = {f"{name}_ids": values for name, values in ids.items()}
        if kind == "KTO":
            columns |= {"KL_completion_ids": ids["completion"][::-1], "label": list(rows["label"])}
        rows = datasets.Dataset.from_dict(columns)

    def launch(checkpoint):
        args = getattr(hf_ext, f"{kind}Config")(**settings(folder, bf16=False, **changes))
        options = {"reward_funcs": varied_reward} if kind == "GRPO" else {}
        options |= {"peft_config": LoraConfig(r=16, target_modules="all-linear")} if lora else {}
        args.model_init_kwargs = {"use_kernels": False, "dtype": "float32", "device_map": None}
        trainer = getattr(hf_ext, f"{kind}Trainer")(str(base), args=args, train_dataset=rows, **options)
        if kind == "GRPO":
            generate = trainer._generate_single_turn
            trainer._generate_single_turn = lambda *a: (
                [ids[: 1 + n % 4] for n, ids in enumerate(generate(*a)[0])],
                None,
                None,
            )
        trainer.train(resume_from_checkpoint=checkpoint)
        assert trainer.plan, trainer.stock_reason
        return trainer

    trainer = launch(None)
    found = {key: [entry[key] for entry in trainer.state.log_history if key in entry] for key in ("loss", "grad_norm")}
    if kind != "GRPO":
        found["held_out"] = [row["loss"] for row in trainer.example_figures(rows.select(range(3)))]
    resumed = launch(f"{folder}/checkpoint-1").state.log_history
    found["resumed"] = [entry["grad_norm"] for entry in resumed if "grad_norm" in entry]
    assert found["resumed"] == pytest.approx(found["grad_norm"], rel=1e-5)
    return found | {"engine": engine_of(trainer.model_wrapped)}
