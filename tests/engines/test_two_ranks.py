"""Two CPU ranks under the real launchers and engines, against a plain loop in one process."""

import json
import math
import os
import random
from functools import cache
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM

from tests.engines.jobs import callbacks_on_stock_trainer, join_late, run_recipe
from tests.engines.ranks import Jobs
from tests.model.build import IDS, load, logits, saved
from tests.runner.forked import assert_same_weights
from tests.tiny import tiny_model, tiny_tokenizer

ENGINES = {
    "ddp": {},
    "fsdp": {"fsdp": True},
    **{name: {"deepspeed": name} for name in ("zero1", "zero2", "zero2_offload", "zero3", "zero3_offload")},
}
# Each is a model, and how it is tuned.
TUNINGS = {
    "full": ("llama", {"finetune_type": "full"}),
    "lora": ("llama", {"lora_r": 16}),
    "new_token": ("llama", {"added_tokens": ["<a>"], "lora_modules_to_save": ["norm"]}),
    "tied_new_token": ("tied", {"added_tokens": ["<a>"]}),
    "stock_step": ("mpt", {}),  # ALiBi needs the stock step, and this forward pass takes no token count.
}
CASES = [
    *((engine, tuning) for engine in ENGINES for tuning in ("full", "lora")),
    *(("fsdp", "new_token"), ("fsdp", "tied_new_token"), ("zero3", "new_token"), ("zero3", "tied_new_token")),
    *(("ddp", "stock_step"), ("zero2", "stock_step")),
]
RECIPES = {
    "openllama3b_zero2": "zero2_offload",
    "llama7b_alpaca_neftune_fsdp": "fsdp",
    "falcon7b_orca_qlora": "ddp",
    "pythia160m_minipile": "ddp",
    "chat_qlora_zero3": "zero3_offload",
}
SCHEDULE = {"learning_rate": 1e-2, "lr_scheduler_type": "cosine", "warmup_steps": 1, "logging_steps": 1}
# 22 rows in steps of 7: the ranks get unequal shares, and in the last step one of them gets nothing.
ROWS, STEP, STEPS, MIN_LR = 22, 7, 4, 4e-3
RATES = [max(MIN_LR, 1e-2 * (1 + math.cos(math.pi * (i - 1) / (STEPS - 1))) / 2 if i else 0) for i in range(STEPS)]


def rows():
    """From 2 to 50 labels a row."""
    rng = random.Random(0)
    for _ in range(ROWS):
        prompt, answer = (rng.choices(range(3, 300), k=k) for k in (rng.choice([1, 30]), rng.choice([2, 2, 9, 50])))
        yield {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The models and the data."""
    folder, size = tmp_path_factory.mktemp("two-ranks"), {"vocab_size": len(tiny_tokenizer())}
    saved(tiny_model(num_key_value_heads=2, **size), folder / "llama")
    saved(tiny_model(tie_word_embeddings=True, **size), folder / "tied")
    for architecture in ("mpt", "falcon", "gpt_neox"):
        saved(tiny_model(architecture, **size), folder / architecture)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows()))
    return folder


def settings(home, engine, tuning):
    model, keys = TUNINGS[tuning]
    data = {
        "dataset": home / "rows.jsonl",
        "eval_dataset": home / "rows.jsonl",
        "train_sampling_strategy": "sequential",
    }
    step = {"examples_per_step": STEP, "max_steps": STEPS, "min_lr": MIN_LR, "adam_epsilon": 1e-4, **SCHEDULE}
    return {
        "model_name_or_path": home / model,
        "bf16": False,
        "save_steps": 2,
        **data,
        **step,
        **keys,
        **ENGINES[engine],
    }


@pytest.fixture(scope="module")
def launched(home, chat_file):
    """`launched(job)` runs the launcher of that job, once, with all of its jobs."""
    jobs = {"deepspeed": {}, "torchrun": {}, "accelerate": {}}

    def add(name, engine, function, launcher=None, **arguments):
        jobs[launcher or ("deepspeed" if "zero" in engine else "torchrun")][name] = (function, arguments)

    for engine, tuning in CASES:
        add(f"{engine}-{tuning}", engine, run_recipe, **settings(home, engine, tuning))
    resumed = {"resume_from_checkpoint": home / "torchrun/fsdp-lora/checkpoint-2"}
    add("fsdp-resumed", "fsdp", run_recipe, **settings(home, "fsdp", "lora"), **resumed)
    for engine in ("fsdp", "zero3"):
        keys = {"max_steps": STEPS, "save_steps": 2, "report_to": "none", **SCHEDULE, **ENGINES[engine]}
        add(f"{engine}-callbacks", engine, callbacks_on_stock_trainer, model_dir=home / "llama", **keys)
    for recipe, engine in RECIPES.items():
        model = {"falcon7b_orca_qlora": "falcon", "pythia160m_minipile": "gpt_neox"}.get(recipe, "llama")
        keys = {"model_name_or_path": home / model, "dataset": chat_file, "max_steps": 3, "push_to_hub": False}
        launcher = "accelerate" if engine == "ddp" else None
        add(recipe, engine, run_recipe, launcher, recipe=recipe, report_to="none", **keys)
    add("late", "ddp", join_late)

    @cache
    def launch(launcher):
        (home / launcher).mkdir()
        return Jobs(launcher, jobs[launcher], home / launcher)

    return lambda job: launch(next(launcher for launcher in jobs if job in jobs[launcher]))


@cache
def plain_loop(home, tuning):
    """Each step's loss and gradient norm, the loss over all rows at the end, and the trained model."""
    name, keys = TUNINGS[tuning]
    model, _ = load(home / name, **keys)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer, data = torch.optim.AdamW(trained, eps=1e-4, weight_decay=0), list(rows())

    def mean_loss(chosen):
        scores = torch.cat([model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1] for row in chosen])
        return torch.nn.functional.cross_entropy(scores, torch.tensor([i for row in chosen for i in row["labels"][1:]]))

    losses, norms = [], []
    for step, rate in enumerate(RATES):
        loss = mean_loss(data[step * STEP : (step + 1) * STEP])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, mean_loss(data).item(), model


def stock_load(folder):
    loader = AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32)


def assert_follows_the_plain_loop(seen, folder, home, tuning):
    losses, norms, final_loss, model = plain_loop(home, tuning)
    assert seen["fast"] == (tuning != "stock_step")
    assert seen["loss"] == pytest.approx(losses, abs=1e-4)
    assert seen["grad_norm"] == pytest.approx(norms, rel=1e-4)
    assert seen["eval_loss"][-1] == pytest.approx(final_loss, abs=1e-4)
    assert seen["applied_lr"] == pytest.approx(RATES)
    assert seen["learning_rate"] == pytest.approx(RATES)
    torch.testing.assert_close(logits(stock_load(folder / "final")), logits(model), atol=1e-3, rtol=0)


@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_one_process_trains_and_saves_as_a_plain_loop_does(home, tmp_path, tuning):
    seen = run_recipe(tmp_path, **settings(home, "ddp", tuning), use_cpu=True)
    assert seen["engine"] == "alone"
    assert_follows_the_plain_loop(seen, tmp_path, home, tuning)


@pytest.mark.parametrize(("engine", "tuning"), CASES)
def test_two_ranks_train_and_save_as_a_plain_loop_does(home, launched, engine, tuning):
    jobs = launched(name := f"{engine}-{tuning}")
    assert (jobs.result(name)["engine"], jobs.result(name)["local_ranks"]) == (engine, "2")
    assert_follows_the_plain_loop(jobs.result(name), jobs.folder / name, home, tuning)


@pytest.mark.parametrize("engine", ENGINES)
def test_only_rank_zero_prints_and_its_plan_lists_the_devices(launched, engine):
    jobs = launched(name := f"{engine}-lora")
    assert "2 x CPU" in jobs.printed(name)
    assert jobs.printed(name, rank=1) == ""


@pytest.mark.parametrize("job", ["fsdp-full", "fsdp-lora", "zero3-full", "zero3-lora"])
def test_a_sharding_engine_loads_no_full_copy_on_the_second_rank(launched, job):
    assert launched(job).result(job, rank=1)["weightless"]


def test_an_adapter_resumed_under_fsdp_gets_back_the_shards_of_every_rank(launched):
    jobs = launched("fsdp-resumed")
    assert jobs.result("fsdp-resumed")["applied_lr"] == pytest.approx(RATES[2:])
    assert_same_weights(jobs.folder / "fsdp-resumed/final", jobs.folder / "fsdp-lora/final")


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_the_callbacks_work_on_stock_trainer_under_a_sharding_engine(home, launched, engine):
    jobs = launched(name := f"{engine}-callbacks")
    seen = jobs.result(name)
    assert seen["engine"] == engine
    assert seen["applied_lr"] == pytest.approx(RATES)
    assert seen["learning_rate"] == pytest.approx(RATES)
    assert seen["noise"] == pytest.approx([5 / math.sqrt(32 * 64), 0], rel=0.01)
    for folder in ("adapter_model", f"checkpoint-{STEPS}"):
        model = PeftModel.from_pretrained(stock_load(home / "llama"), jobs.folder / name / folder)
        torch.testing.assert_close(logits(model, torch.arange(3, 11)[None]), torch.tensor(seen["logits"]))


@pytest.mark.parametrize(("recipe", "engine"), RECIPES.items())
def test_each_scripts_recipe_runs_under_its_engine_and_stock_libraries_load_the_result(launched, recipe, engine):
    jobs = launched(recipe)
    seen, folder = jobs.result(recipe), jobs.folder / recipe
    assert (seen["engine"], seen["fast"]) == (engine, True)
    model = stock_load(folder / "final")
    before = stock_load(Path(json.loads((folder / "recipe.json").read_text())["model_name_or_path"]))
    assert logits(model, IDS).isfinite().all()
    assert not torch.equal(logits(model)[..., :300], logits(before)[..., :300])
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
    if recipe == "chat_qlora_zero3":
        torch.testing.assert_close(logits(stock_load(folder / "merged")), logits(model), atol=0.02, rtol=0)


def test_a_rank_may_prepare_for_longer_than_the_timeout(launched):
    assert launched("late").result("late") == 2


def test_deepspeed_leaves_no_shared_memory_behind(launched):
    jobs = json.loads((launched("zero1-full").folder / "jobs.json").read_text())
    names = (f"deepspeed_allreduce_buffer_{os.getuid()}_127.0.0.1_{job['port']}_*" for job in jobs)
    assert [file for name in names for file in Path("/dev/shm").glob(name)] == []
