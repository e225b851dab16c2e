"""What DPO, KTO and GRPO have in common: other architectures, resuming, and several ranks."""

from contextlib import suppress

import pytest
import torch
import transformers
from peft import LoraConfig

import hf_ext
from tests.engines.ranks import Jobs
from tests.families import adapted, family
from tests.parity import with_lora
from tests.tiny import tiny_model
from tests.trainer.objectives import assert_parity, build, in_ranks, train

KINDS = ["DPO", "KTO", "GRPO"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "lora"), [("Qwen3.5", True), ("LFM2", False)])
def test_a_hybrid_matches_trl(name, lora, kind, tmp_path):
    changes = {"beta": 0.2 * lora} if kind == "GRPO" else {}
    trainer = assert_parity(kind, adapted(family(name)) if lora else family(name), tmp_path, **changes)
    assert trainer.plan.share_prefixes


def test_experts_with_an_adapter_match_trl_without_the_routers_loss(tmp_path):
    assert_parity("DPO", adapted(family("Qwen3-MoE")), tmp_path, router_aux_loss_coef=0.0)


@pytest.mark.parametrize("continued", [True, False])
def test_a_16_bit_model_starts_exactly_level_with_its_reference(continued, tmp_path):
    options = {} if continued else {"peft_config": LoraConfig(target_modules="all-linear")}
    model = with_lora(tiny_model().bfloat16()) if continued else tiny_model().bfloat16()
    first = train(hf_ext, "DPO", model, tmp_path, options=options, bf16=True, max_steps=1).state.log_history[0]
    assert first["rewards/chosen"] == first["rewards/rejected"] == first["rewards/accuracies"] == 0


class Killed(transformers.TrainerCallback):
    """In the first step after a checkpoint."""

    saved = False

    def on_save(self, *args, **kwargs):
        self.saved = True

    def on_pre_optimizer_step(self, *args, **kwargs):
        if self.saved:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("DPO", {"disable_dropout": False}),
        ("KTO", {}),
        ("GRPO", {"beta": 0.1, "num_iterations": 2}),
        ("GRPO", {"steps_per_generation": 6, "num_iterations": 2}),
    ],
    ids=str,
)
def test_a_run_that_is_killed_after_every_step_ends_with_the_weights_of_an_unbroken_one(
    kind, changes, tmp_path, passes
):
    model = with_lora(tiny_model(), lora_dropout=0.1)
    changes = changes | {"max_steps": 5, "optim": "adamw_torch", "learning_rate": 1e-2, "sampled": True}
    unbroken = train(hf_ext, kind, model, tmp_path / "unbroken", **changes)
    expected = [*passes]
    passes.clear()
    for launch in range(5):
        trainer = build(hf_ext, kind, model, tmp_path / "broken", save_strategy="steps", save_steps=1, **changes)
        trainer.add_callback(Killed())
        with suppress(KeyboardInterrupt):
            trainer.train(resume_from_checkpoint=launch > 0)
        assert trainer.state.global_step == launch + 1
    torch.testing.assert_close(trainer.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    if kind != "GRPO":  # The reference is asked in two steps, of which one was lost once.
        assert sum(not graded for _, graded in passes) < 2 * sum(not graded for _, graded in expected)


CASES = {
    "torchrun": [("ddp", "KTO", True), ("ddp", "GRPO", False), ("fsdp", "DPO", False), ("fsdp", "GRPO", True)],
    "deepspeed": [("zero2", "DPO", True), ("zero3", "KTO", False), ("zero3", "GRPO", True)],
}


@pytest.mark.parametrize("launcher", CASES)
def test_two_ranks_give_one_processes_result(launcher, tmp_path, model_dir):
    cases = {
        "-".join(map(str, case)): dict(zip(("engine", "kind", "lora"), case, strict=True)) for case in CASES[launcher]
    }
    jobs = Jobs(launcher, {name: (in_ranks, case | {"base": model_dir}) for name, case in cases.items()}, tmp_path)
    for name, case in cases.items():
        expected = in_ranks(tmp_path / f"alone-{name}", base=model_dir, **case | {"engine": None})
        found = jobs.result(name)
        assert (found.pop("engine"), expected.pop("engine")) == (case["engine"], "alone")
        for key, values in expected.items():
            assert found[key] == pytest.approx(values, rel=2e-3, abs=2e-5), (name, key)
