import math
from types import SimpleNamespace

import pytest
import torch

from hf_ext.errors import RunError
from hf_ext.runner.divergence import MAX_SCALER_SKIPS, DivergenceGuard
from tests.runner.faults import OverflowWeight, Poison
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
    assert [math.isfinite(loss) for loss in logged(tmp_path, "loss").values()] == [True, True, backward, True]
    assert logged(tmp_path, "learning_rate")[4] == pytest.approx(3e-3 / 4)
    metrics = read(tmp_path / "metrics.json")
    assert metrics["skipped_steps"] == 1
    assert metrics["train_loss"] == pytest.approx(sum(logged(tmp_path, "loss")[step] for step in (1, 2, 4)) / 3)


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


def test_fp16_scaler_skips_are_normal_until_no_scale_can_help():
    guard, trainer = DivergenceGuard(), SimpleNamespace(args=SimpleNamespace(fp16=True))
    for step in range(1, MAX_SCALER_SKIPS + 1):
        guard.stop_if_diverged(step - 1)
        guard.inspect(trainer, torch.tensor(2.0 * step), torch.tensor(math.inf))
        assert (guard.skipped, guard.loss) == (False, 2.0)
    with pytest.raises(RunError, match=f"from step 1 to step {MAX_SCALER_SKIPS}"):
        guard.stop_if_diverged(MAX_SCALER_SKIPS)
