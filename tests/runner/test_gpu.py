import os
import warnings
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from hf_ext.runner.loop.divergence import DivergenceGuard
from tests.runner.faults import Signal
from tests.runner.forked import logged, read, run, weights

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
