import os
import warnings
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from hf_ext.runner.loop.divergence import DivergenceGuard
from tests.engines.ranks import free_ports
from tests.families import family
from tests.model.build import saved
from tests.runner.faults import Signal
from tests.runner.forked import command, logged, read, run, weights

pytestmark = pytest.mark.gpu
ONE_GPU = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


def test_main_recipe_trains_and_merges_from_a_local_folder(model_dir, tmp_path):
    settings = {"model_name_or_path": model_dir, "output_dir": tmp_path, "learning_rate": 3e-3, "merge": True}
    run(settings | {"max_steps": 30}, recipe="sft_qlora", env=ONE_GPU, gpu=True).ok()
    metrics, record = read(tmp_path / "metrics.json"), read(tmp_path / "run.json")
    assert torch.cuda.get_device_name() in record["hardware"]["devices"]
    assert record["stock_reason"] is None
    assert metrics["eval_loss"] < metrics["initial_eval_loss"] - 0.1
    assert metrics["merged_eval_loss"] == pytest.approx(metrics["eval_loss"], rel=0.01)
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model_dir, use_kernels=False), tmp_path / "final"
    )
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize(
    "kind",
    [{"bf16": True, "finetune_type": "qlora", "optim": "paged_adamw_8bit"}, {"bf16": None, "fp16": True}],
    ids=["bf16-qlora-paged", "fp16-lora"],
)
def test_resumed_run_matches_straight_run_within_rounding(base, tmp_path, kind):
    straight, resumed = tmp_path / "straight", tmp_path / "resumed"
    run(base | kind | {"output_dir": straight}, env=ONE_GPU, gpu=True).ok()
    assert run(base | kind | {"output_dir": resumed}, Signal(step=8), env=ONE_GPU, gpu=True).status == 143
    run(base | kind | {"output_dir": resumed}, env=ONE_GPU, gpu=True).ok()
    assert logged(resumed, "learning_rate") == logged(straight, "learning_rate")
    assert logged(resumed, "loss") == pytest.approx(logged(straight, "loss"), rel=2e-3)
    # Against how far the weights move after step 9. Other dropout, noise or optimizer state would be a large share.
    start, end, other = (flat(folder) for folder in (straight / "checkpoint-9", straight / "final", resumed / "final"))
    assert (other - end).norm() < 0.2 * (end - start).norm()


@pytest.mark.parametrize("name, finetune_type", [("Qwen3.5", "lora"), ("Qwen3-MoE", "qlora"), ("gpt-oss", "qlora")])
def test_a_family_trains_as_on_a_cpu_and_answers(name, finetune_type, chat_file, tmp_path):
    keys = {"model_name_or_path": saved(family(name), tmp_path / "base"), "dataset": chat_file, "logging_steps": 1}
    keys |= {"finetune_type": finetune_type, "max_steps": 4, "learning_rate": 3e-3}
    on_cpu, on_gpu, answers = tmp_path / "cpu", tmp_path / "gpu", tmp_path / "answers.jsonl"
    run(keys | {"output_dir": on_cpu, "bf16": False}).ok()
    run(keys | {"output_dir": on_gpu, "bf16": True, "merge": True}, env=ONE_GPU, gpu=True).ok()
    assert read(on_gpu / "run.json")["plan"]["grouped_experts"] == (name != "Qwen3.5")
    assert logged(on_gpu, "loss") == pytest.approx(logged(on_cpu, "loss"), rel=0.01)
    predict = ["predict", str(on_gpu), "--dataset", str(chat_file), "--output", str(answers), "--max_new_tokens", "4"]
    command(predict, env=ONE_GPU, gpu=True).ok()
    assert answers.read_text().count('"prediction"') == len(chat_file.read_text().splitlines())


@pytest.mark.parametrize("recipe", ["dpo_lora", "kto_lora", "grpo_lora"])
def test_an_objective_trains_on_the_fast_step(recipe, model_dir, tmp_path):
    keys = {"model_name_or_path": model_dir, "output_dir": tmp_path, "max_steps": 2, "logging_steps": 1}
    run(keys, recipe=recipe, env=ONE_GPU, gpu=True).ok()
    assert read(tmp_path / "run.json")["stock_reason"] is None
    assert torch.tensor([*logged(tmp_path, "grad_norm").values()]).isfinite().tolist() == [True, True]


@pytest.mark.parametrize("engine", [{"deepspeed": "zero3"}, {"fsdp": True}], ids=["zero3", "fsdp"])
def test_an_engine_on_one_card_trains_as_one_process(engine, model_dir, chat_file, tmp_path):
    if "deepspeed" in engine:
        pytest.importorskip("deepspeed")
    keys = {"model_name_or_path": model_dir, "dataset": chat_file, "max_steps": 3, "logging_steps": 1, "bf16": True}
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    rank |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0])}
    run(keys | {"output_dir": tmp_path / "alone"}, env=ONE_GPU, gpu=True).ok()
    run(keys | engine | {"output_dir": tmp_path / "engine"}, env=ONE_GPU | rank, gpu=True).ok()
    assert logged(tmp_path / "engine", "loss") == pytest.approx(logged(tmp_path / "alone", "loss"), rel=0.01)


def flat(folder):
    return torch.cat([tensor.flatten() for _, tensor in sorted(weights(folder).items())])


def test_divergence_guard_waits_for_the_gpu_once():
    loss, norm = torch.ones(2, device="cuda")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            DivergenceGuard().inspect(SimpleNamespace(args=SimpleNamespace(fp16=False)), loss, norm)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(warning.message) for warning in caught) == 1
