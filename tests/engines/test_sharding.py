"""What CPU ranks hold and save under ZeRO-3 and FSDP2, against a plain loop in one process."""

import json
import math
import os
import time
from unittest.mock import patch

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

import hf_ext
import hf_ext.model.build
import hf_ext.runner.train
from hf_ext.engines.configs import allow_fsdp_on_cpu
from hf_ext.outputs.checkpoints import Checkpoint
from hf_ext.step.head import head_scores
from tests.engines.held import (
    ENGINES,
    ROWS,
    SMALL_ADAPTER,
    deep_base,
    held_by_phase,
    most_held,
    on_four_ranks,
    settings,
)
from tests.engines.jobs import run_recipe
from tests.engines.ranks import Jobs
from tests.model.build import load, saved
from tests.runner.forked import assert_same_weights
from tests.tiny import tiny_model, tiny_tokenizer

QLORA = {"finetune_type": "qlora"}
# Each is an engine, a model, and how it is tuned.
CASES = {
    "zero3": ("zero3", "deep", SMALL_ADAPTER),
    "fsdp": ("fsdp", "deep", SMALL_ADAPTER),
    "zero3-8bit": ("zero3", "small", QLORA | {"bits": 8, "lora_bias": "all"}),
    "fsdp-8bit": ("fsdp", "small", QLORA | {"bits": 8, "lora_bias": "all"}),
    "zero3-dora": ("zero3", "small", QLORA | {"use_dora": True}),
}


def slow_first_rank(folder, **keys):
    """It takes longer than `ddp_timeout` to open the folder, to read the weights, and to checksum a checkpoint."""

    def slowly(function):
        return lambda *args, **kwargs: (time.sleep(4 * (os.environ["RANK"] == "0")), function(*args, **kwargs))[1]

    with (
        patch("hf_ext.model.build.load_weights", slowly(hf_ext.model.build.load_weights)),
        patch.object(Checkpoint, "seal", slowly(Checkpoint.seal)),
        patch("hf_ext.runner.start.claim_folder", slowly(hf_ext.runner.start.claim_folder)),
    ):
        return run_recipe(folder, ddp_timeout=3, **keys)


def nan_at_second_step(folder, **keys):
    trainers, train = [], hf_ext.runner.train.train

    def watched(trainer, *args):
        trainers.append(trainer)
        train(trainer, *args)

    def poisoned(*args):
        factor = math.nan if trainers[0].state.global_step == 1 else 1
        return {"log_probs": head_scores(*args)["log_probs"] * factor}

    with patch("hf_ext.step.flat_model.head_scores", poisoned), patch("hf_ext.runner.train.train", watched):
        return run_recipe(folder, **keys)


def own_script(folder, model_dir, quantized, **keys):
    """A user's model on the drop-in trainer. Notes the share of its weights still gathered for the backward pass."""
    if keys.get("fsdp"):
        allow_fsdp_on_cpu(keys)
    args = hf_ext.TrainingArguments(folder, max_steps=1, per_device_train_batch_size=1, save_strategy="no", **keys)
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)} if quantized else {}
    base = transformers.AutoModelForCausalLM.from_pretrained(model_dir, **options)
    model = get_peft_model(base, LoraConfig(target_modules="all-linear"))
    layers = [module.base_layer for module in model.modules() if hasattr(module, "base_layer")]
    storages, alive = {}, []

    def note(layer, *_):
        storages[layer] = torch.multiprocessing.reductions.StorageWeakRef(layer.weight.untyped_storage())

    def count(*_):
        found = (torch.UntypedStorage._new_with_weak_ptr(ref.cdata) for ref in storages.values())
        alive.append(sum(storage is not None and storage.nbytes() > 0 for storage in found))

    for layer in layers:
        layer.register_forward_hook(note)
    norm = base.base_model.ln_f
    norm.register_forward_hook(lambda _, args, out: out.register_hook(count) and None if out.requires_grad else None)
    rows = [{"input_ids": row, "labels": row} for row in ROWS]
    hf_ext.Trainer(model, args, train_dataset=rows).train()
    split = all(isinstance(layer.weight, DTensor) or not layer.weight.numel() for layer in layers)
    return {"alive": alive[-1] / len(layers), "split": split}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("sharding"), {"vocab_size": len(tiny_tokenizer())}
    # Odd sides, so that the shards are unequal.
    saved(tiny_model(attention_bias=True, intermediate_size=67, **size), folder / "small")
    saved(tiny_model(tie_word_embeddings=True, **size), folder / "tied")
    saved(tiny_model("falcon", num_hidden_layers=4, **size), folder / "falcon")
    (folder / "weights").write_text(str(deep_base(folder / "deep", 64)))
    return folder


def planned(home, function, base):
    chosen = {name: ENGINES[engine] | keys for name, (engine, model, keys) in CASES.items() if model == base}
    return {name: (function, settings(home, base, **keys)) for name, keys in chosen.items()}


@pytest.fixture(scope="module")
def deep_jobs(home):
    (home / "deep_jobs").mkdir()
    return on_four_ranks(planned(home, held_by_phase, "deep"), home / "deep_jobs")


@pytest.fixture(scope="module")
def jobs(home):
    plan = planned(home, run_recipe, "small")
    whole_norm = {"added_tokens": ["<a>"], "lora_modules_to_save": ["norm"], "bf16": True}
    plan["zero3-bf16"] = (run_recipe, settings(home, "small", deepspeed="zero3", **whole_norm))
    unchecked = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True, "check_grad_overflow": False}}
    plan["zero2-bf16"] = (nan_at_second_step, settings(home, "small", deepspeed=unchecked, bf16=True))
    plan["slow"] = (slow_first_rank, settings(home, "small", fsdp=True, max_steps=1))
    tied = settings(home, "tied", fsdp=True, added_tokens=["<a>"], save_steps=2, **QLORA)
    plan["straight"] = (run_recipe, tied)
    plan["resumed"] = (run_recipe, tied | {"resume_from_checkpoint": home / "jobs/straight/checkpoint-2"})
    script = {"model_dir": home / "falcon", "quantized": True}
    plan |= {f"script-{engine}": (own_script, script | keys) for engine, keys in ENGINES.items()}
    plan["script-transposed"] = (own_script, script | ENGINES["zero3"] | {"quantized": False})
    (home / "jobs").mkdir()
    return Jobs("torchrun", plan, home / "jobs")


@pytest.mark.parametrize("engine", ENGINES)
def test_a_rank_never_holds_much_more_than_its_quarter_of_a_4bit_base(home, deep_jobs, engine):
    held = most_held(deep_jobs, engine, int((home / "weights").read_text()) / 2)
    assert min(held.values()) >= 0.25
    assert max(held.values()) < 0.45, held


@pytest.mark.parametrize("name", CASES)
def test_a_split_quantized_base_trains_the_adapter_of_one_process(home, request, name):
    _, base, keys = CASES[name]
    jobs = request.getfixturevalue("deep_jobs" if base == "deep" else "jobs")
    model, _ = load(home / base, lora_dropout=0, **keys)
    start = {key: tensor.clone() for key, tensor in get_peft_model_state_dict(model).items()}
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.1)
    for rows in (ROWS[:4], ROWS[4:8], ROWS[8:]):
        labels = sum(len(row) - 1 for row in rows)
        for ids in (torch.tensor([row]) for row in rows):
            model(input_ids=ids, labels=ids, num_items_in_batch=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert jobs.result(name)["engine"] == CASES[name][0]
    found, expected = (
        load_file(jobs.folder / name / "final/adapter_model.safetensors"),
        get_peft_model_state_dict(model),
    )
    error, change = (torch.cat([(one[key] - expected[key]).flatten() for key in expected]) for one in (found, start))
    assert error.norm() < 1e-4 * change.norm()


def test_a_split_base_with_tied_token_rows_resumes_under_fsdp(jobs):
    assert jobs.result("resumed")["applied_lr"].count(0.1) == 1
    assert_same_weights(jobs.folder / "resumed/final", jobs.folder / "straight/final")


def test_dora_gives_sample_answers_under_zero3(jobs):
    jobs.result("zero3-dora")
    samples = json.loads((jobs.folder / "zero3-dora/samples.json").read_text())
    assert len(samples["before"]) == len(samples["after"]) == len(samples["prompts"]) > 0


@pytest.mark.parametrize("name", ["zero3-bf16", "zero2-bf16"])
def test_deepspeeds_adapter_is_saved_from_its_fp32_copy(jobs, name):
    jobs.result(name)
    final, last = (load_file(jobs.folder / name / f"{f}/adapter_model.safetensors") for f in ("final", "checkpoint-3"))
    torch.testing.assert_close(final, last, rtol=0, atol=0)
    trained = [tensor for key, tensor in final.items() if "lora_B" in key or "norm" in key]
    assert all(tensor.dtype == torch.float32 and (tensor != tensor.bfloat16()).any() for tensor in trained)


def test_deepspeeds_held_out_loss_is_that_of_the_saved_adapter(home, jobs):
    base = transformers.AutoModelForCausalLM.from_pretrained(home / "small", dtype=torch.bfloat16).float()
    reported = jobs.result("zero2-bf16")["eval_loss"][-1]
    model = PeftModel.from_pretrained(base, jobs.folder / "zero2-bf16/final").eval()
    labels, rows = sum(len(row) - 1 for row in ROWS), [torch.tensor([row]) for row in ROWS]
    loss = sum(model(input_ids=ids, labels=ids, num_items_in_batch=labels).loss.item() for ids in rows)
    assert reported == pytest.approx(loss, abs=1e-6)


def test_deepspeed_skips_a_nan_step_whatever_its_file_says(jobs):
    jobs.result("zero2-bf16")
    metrics = json.loads((jobs.folder / "zero2-bf16/metrics.json").read_text())
    assert (metrics["skipped_steps"], math.isfinite(metrics["eval_loss"])) == (1, True)


def test_the_first_rank_may_read_and_checksum_for_longer_than_the_timeout(jobs):
    assert len(jobs.result("slow")["loss"]) == 1


@pytest.mark.parametrize("name", ["script-zero3", "script-fsdp", "script-transposed"])
def test_a_scripts_own_model_keeps_no_gathered_weights_for_the_backward_pass(jobs, name):
    assert jobs.result(name)["split"]
    assert jobs.result(name)["alive"] <= 0.25
