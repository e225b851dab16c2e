"""The estimate of a rank's lasting state, against the tensors that two CPU ranks hold and against `hf-ext check`."""

import json
import random

import pytest

from hf_ext.commands.machine import Machine
from hf_ext.model.build import empty_model
from hf_ext.recipe.load import load_recipe
from tests.engines.ranks import Jobs
from tests.engines.weighing import weigh
from tests.model.build import saved
from tests.runner.forked import flags
from tests.tiny import tiny_model, tiny_tokenizer

pytest.importorskip("deepspeed")

CASES = {
    "ddp_qlora_fp32": {"finetune_type": "qlora", "bf16": False, "double_quant": False},
    "fsdp_full": {"fsdp": True},
    "zero1_full": {"deepspeed": "zero1"},
    "zero2_lora": {"deepspeed": "zero2", "finetune_type": "lora"},
    "zero3_full": {"deepspeed": "zero3"},
    "zero3_lora": {"deepspeed": "zero3", "finetune_type": "lora"},
    "fsdp_qlora": {"fsdp": True, "finetune_type": "qlora"},
}
RESUMED = ("fsdp_full", "zero3_full")


def settings(home, case):
    shared = {"model_name_or_path": home / "model", "dataset": home / "rows.jsonl", "eval_size": 0, "bf16": True}
    steps = {"examples_per_step": 4, "max_steps": 2, "finetune_type": "full"}
    return shared | steps | ({"save_steps": 1} if case in RESUMED else {"save_strategy": "no"}) | CASES[case]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("estimate"), random.Random(0)
    saved(tiny_model(hidden_size=128, intermediate_size=352, vocab_size=1001).bfloat16(), folder / "model")
    rows = [{"input_ids": rng.choices(range(3, 300), k=24)} for _ in range(8)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture(scope="module")
def jobs(home):
    jobs = {case: (weigh, settings(home, case)) for case in CASES}
    for case in RESUMED:
        jobs[f"{case}_resumed"] = weigh, settings(home, case) | {"resume_from_checkpoint": home / case / "checkpoint-1"}
    return Jobs("deepspeed", jobs, home)


@pytest.mark.parametrize("case", [*CASES, *(f"{case}_resumed" for case in RESUMED)])
def test_the_estimate_is_within_a_tenth_of_what_a_rank_holds_and_never_under(case, jobs):
    ranks = [jobs.result(case, rank) for rank in range(2)]
    held = max(rank["held"] for rank in ranks)
    assert held <= sum(ranks[0]["state"]) <= 1.1 * held


@pytest.mark.parametrize("case", ["ddp_qlora_fp32", "zero1_full", "zero3_full", "zero3_full_resumed", "zero3_lora"])
def test_what_exists_before_the_first_step_is_counted_once(case, jobs):
    held, counted = jobs.result(case)["before"]
    assert held <= counted <= 1.05 * held


def test_a_resumed_rank_counts_its_own_shard_of_the_optimizer(jobs):
    for case in RESUMED:
        (held, counted), (held_at_first, counted_at_first) = (
            jobs.result(n)["before"] for n in (f"{case}_resumed", case)
        )
        assert counted - counted_at_first == pytest.approx(held - held_at_first, rel=0.03)
        assert held > 1.5 * held_at_first


@pytest.mark.parametrize("case", CASES)
def test_check_gives_the_runs_estimate_without_weights_or_ranks(case, jobs, home):
    recipe = load_recipe(flags(settings(home, case)))
    machine = Machine(recipe, gpus=2)
    footprint = machine.footprint(empty_model(recipe.model, tiny_tokenizer(), machine.dtype), 24, None)
    found = [footprint.weights, footprint.gradients, footprint.optimizer]
    assert [*found, footprint.gathered] == pytest.approx([*(run := jobs.result(case))["state"], run["gathered"]], 1e-3)
