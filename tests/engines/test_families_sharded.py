"""A hybrid and a mixture under ZeRO-3 and FSDP2, against one process."""

import json

import pytest

from tests.engines.test_two_ranks import rows
from tests.families import QWEN4, TEXT, family
from tests.model.build import saved
from tests.runner.forked import assert_same_weights, logged, read, run
from tests.step.test_families_flat import lively
from tests.tiny import tiny_model

ENGINES = {"zero3": {"deepspeed": "zero3"}, "fsdp": {"fsdp": True}}
# The mixture's balancing loss is on, so each rank needs the other's choices.
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
CASES = {
    "hybrid": ("Qwen3.5", {}, "lora"),
    "mixture": ("Qwen3-MoE", BALANCED, "lora"),
    "hybrid mixture in 4 bits": ("Qwen3-Next", {}, "qlora"),
    "hybrid mixture in full": ("Granite 4", {}, "full"),
}


@pytest.fixture(scope="module", params=CASES)
def alone(request, tmp_path_factory):
    """The settings, and the folder of a run in one process. In the last step one rank has no example."""
    folder, (name, changes, finetune_type) = tmp_path_factory.mktemp("alone"), CASES[request.param]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows()))
    keys = {"model_name_or_path": saved(lively(family(name, **changes)), folder / "base"), "bf16": False}
    keys |= {"dataset": folder / "rows.jsonl", "eval_size": 2, "finetune_type": finetune_type, "logging_steps": 1}
    keys |= {"examples_per_step": 19, "max_steps": 2, "save_steps": 1, "learning_rate": 1e-3, "adam_epsilon": 1e-3}
    keys |= {"warmup_steps": 0, "lr_scheduler_type": "constant"}
    run(keys | {"output_dir": folder / "out"}).ok()
    return keys, folder / "out"


@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks_give_one_processs_weights_and_resume_bit_for_bit(alone, engine, tmp_path):
    keys, expected, out = alone[0] | ENGINES[engine], alone[1], tmp_path / "out"
    run(keys | {"output_dir": out}, ranks=2).ok()
    assert read(out / "run.json")["plan"]["grouped_experts"] == read(expected / "run.json")["plan"]["grouped_experts"]
    for key in ("loss", "grad_norm", "eval_loss"):
        assert logged(out, key) == pytest.approx(logged(expected, key), rel=1e-4)
    assert_same_weights(out / "final", expected / "final", 2e-6)
    run(keys | {"output_dir": tmp_path / "again", "resume_from_checkpoint": out / "checkpoint-1"}, ranks=2).ok()
    assert_same_weights(tmp_path / "again/final", out / "final")


def test_ddp_trains_in_full_a_model_whose_indexer_gets_no_gradient(chat_file, tmp_path):
    base = saved(tiny_model("qwen4_text", **TEXT | QWEN4), tmp_path / "base")
    keys = {"model_name_or_path": base, "dataset": chat_file, "finetune_type": "full", "max_steps": 2, "eval_size": 0}
    run(keys | {"output_dir": tmp_path / "out", "bf16": False}, ranks=2).ok()
    assert read(tmp_path / "out/metrics.json")["steps"] == 2
