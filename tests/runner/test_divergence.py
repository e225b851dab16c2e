import math
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from hf_ext.runner.loop.divergence import MAX_SCALER_SKIPS, DivergenceGuard
from hf_ext.step import flat_model
from hf_ext.step import head as loss
from hf_ext.system.errors import RunError
from tests.runner.faults import Fault, OverflowWeight, Poison, Signal
from tests.runner.forked import assert_same_weights, checkpoints, logged, read, run, weights


@pytest.mark.parametrize(
    ("engine", "ranks", "backward"),
    [
        ({}, 1, False),
        ({"max_grad_norm": 0}, 1, True),
        ({}, 2, True),
        ({"fsdp": True}, 2, False),
        ({"deepspeed": "zero2"}, 2, True),
        ({"deepspeed": "zero3"}, 2, False),
    ],
    ids=["loss", "unclipped-gradient", "ddp", "fsdp", "zero2", "zero3"],
)
def test_bad_step_is_reported_and_changes_no_weight(base, straight, tmp_path, engine, ranks, backward):
    settings = base | engine | {"output_dir": tmp_path, "max_steps": 4, "save_steps": 1, "save_total_limit": 3}
    settings |= {"min_lr": None, "lr_scheduler_type": "linear", "warmup_steps": 0}
    output = run(settings, Poison(step=3, rank=ranks - 1, backward=backward), ranks=ranks).ok().output
    assert output.count("Step 3 was skipped") == 1
    assert_same_weights(tmp_path / "checkpoint-3", tmp_path / "checkpoint-2")
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path / "checkpoint-4", tmp_path / "checkpoint-3")
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "final").values())
    assert [math.isfinite(norm) for norm in logged(tmp_path, "grad_norm").values()] == [True, True, False, True]
    assert [math.isfinite(value) for value in logged(tmp_path, "loss").values()] == [True, True, backward, True]
    assert logged(tmp_path, "learning_rate")[4] == pytest.approx(3e-3 / 4)
    metrics = read(tmp_path / "metrics.json")
    assert metrics["skipped_steps"] == 1
    assert metrics["train_loss"] == pytest.approx(sum(logged(tmp_path, "loss")[step] for step in (1, 2, 4)) / 3)


class InfiniteLoss(Fault):
    """As when a label's logit is minus infinity: the gradient stays finite."""

    def on_step_begin(self, args, state, control, **kwargs):
        def spoiled(*arguments):
            return {name: values - torch.inf for name, values in loss.head_scores(*arguments).items()}

        flat_model.head_scores = spoiled if state.global_step + 1 == self.step else loss.head_scores


@pytest.mark.parametrize(
    ("zero", "changes", "fault"),
    [
        ({"stage": 0}, {"max_grad_norm": 0}, Poison(2, 1, backward=True)),
        ({"stage": 0}, {"bf16": True}, Poison(2, 1, backward=True)),
        ({"stage": 1}, {"bf16": True}, Poison(2, 1, backward=True)),
        ({"stage": 2}, {}, InfiniteLoss(2, 1)),
    ],
    ids=["zero0", "zero0-bf16", "zero1-bf16", "finite-gradient"],
)
def test_deepspeed_applies_no_bad_step_whatever_its_file_says(base, tmp_path, zero, changes, fault):
    config = {"zero_optimization": zero, "bf16": {"check_grad_overflow": False}}
    settings = base | changes | {"deepspeed": config, "output_dir": tmp_path, "eval_size": 0, "warmup_steps": 0}
    output = run(settings | {"max_steps": 3, "save_steps": 1, "save_total_limit": 3}, fault, ranks=2).ok().output
    assert output.count("was skipped") == output.count("Step 2 was skipped") == 1
    assert_same_weights(tmp_path / "checkpoint-2", tmp_path / "checkpoint-1")
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path / "checkpoint-3", tmp_path / "checkpoint-2")


def test_five_bad_steps_in_a_row_stop_the_run_and_are_logged_between_logging_steps(base, tmp_path):
    result = run(base | {"output_dir": tmp_path, "logging_steps": 100}, Poison(step=4, last=12))
    assert result.status == 1
    assert "Training diverged: from step 4 to step 8" in result.output
    assert logged(tmp_path, "skipped_steps") == {4: 1, 5: 2, 6: 3, 7: 4, 8: 5}
    assert not (tmp_path / "final").exists()


def test_weights_that_are_not_finite_are_never_saved(base, tmp_path):
    result = run(base | {"output_dir": tmp_path}, OverflowWeight(step=6))
    assert result.status == 1
    assert "after step 6 some weights are not finite" in result.output
    assert checkpoints(tmp_path) == [3]


@pytest.mark.parametrize("limit", [1, 2])
def test_a_streak_rotates_out_neither_the_last_good_checkpoint_nor_the_one_before_it(base, tmp_path, limit):
    settings = base | {"output_dir": tmp_path, "save_steps": 2, "save_total_limit": limit}
    stopped = run(settings, Poison(step=5, last=12), Signal(step=7))
    assert stopped.status == 143 and f"The last good checkpoint is {tmp_path}/checkpoint-2" in stopped.output
    result = run(settings, Poison(step=5, last=12))
    assert result.status == 1 and f"The last good checkpoint is {tmp_path}/checkpoint-2" in result.output
    assert f"{tmp_path}/checkpoint-4 is kept" in result.output
    assert checkpoints(tmp_path) == [2, 4, *[10, 12][-limit:]]


def test_finite_weights_whose_loss_is_not_finite_do_not_replace_good_ones(base, model_dir, tmp_path):
    """The warm-up's first step has a rate of 0, and its second ruins the weights."""
    settings = base | {"output_dir": tmp_path, "learning_rate": 1e30, "min_lr": None}
    result = run(settings | {"save_steps": 1, "save_total_limit": 1})
    assert result.status == 1 and f"The last good checkpoint is {tmp_path}/checkpoint-1" in result.output
    for step, good in ((1, True), (2, False)):
        model = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(model_dir), tmp_path / f"checkpoint-{step}"
        )
        assert model(torch.tensor([[5, 6, 7]])).logits.isfinite().all() == good


def test_a_spared_checkpoint_goes_once_a_good_step_has_followed_the_next(base, tmp_path):
    settings = base | {"output_dir": tmp_path, "save_total_limit": 1, "eval_size": 0, "max_steps": 8}
    assert run(settings, Signal(step=4)).status == 143
    assert checkpoints(tmp_path) == [3, 4]
    run(settings).ok()
    assert checkpoints(tmp_path) == [8]


def test_fp16_scaler_skips_are_normal_until_no_scale_can_help():
    guard, trainer = DivergenceGuard(), SimpleNamespace(args=SimpleNamespace(fp16=True))
    for step in range(1, MAX_SCALER_SKIPS + 1):
        guard.stop_if_diverged(step - 1)
        guard.inspect(trainer, torch.tensor(2.0 * step), torch.tensor(math.inf))
        assert (guard.skipped, guard.loss) == (False, 2.0)
    with pytest.raises(RunError, match=f"from step 1 to step {MAX_SCALER_SKIPS}"):
        guard.stop_if_diverged(MAX_SCALER_SKIPS)
