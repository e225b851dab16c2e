import math

import pytest
import torch
from transformers import SchedulerType

from hf_ext.callbacks import MinLRCallback
from tests.callbacks.stock import TRAINERS, At, stock_trainer

PEAK, FLOOR, STEPS = 1e-3, 3e-4, 8
NEEDS = {
    "cosine_with_min_lr": {"min_lr": 1e-5},
    "cosine_warmup_with_min_lr": {"min_lr": 1e-5},
    "warmup_stable_decay": {"num_decay_steps": 4},
    "reduce_lr_on_plateau": {"mode": "max", "factor": 0.5, "patience": 0},
    "greedy": {"mode": "max", "factor": 0.5, "patience": 0, "min_lr": 1e-6},
}


def rates(trainer):
    """The LR that the optimizer had at each step, and the one logged."""
    applied = []

    def start(optimizer, **_):
        optimizer.optimizer.register_step_pre_hook(lambda inner, *_: applied.append(inner.param_groups[-1]["lr"]))

    trainer.add_callback(At(on_train_begin=start))
    trainer.train()
    return applied, [row["learning_rate"] for row in trainer.state.log_history if "learning_rate" in row]


@pytest.mark.parametrize("kind", TRAINERS)
def test_cosine_is_clamped_as_the_formula_says(tmp_path, kind):
    settings = {"learning_rate": PEAK, "lr_scheduler_type": "cosine", "warmup_steps": 2, "max_steps": STEPS}
    applied, logged = rates(stock_trainer(kind, tmp_path, [MinLRCallback(FLOOR)], lora=True, **settings))
    cosine = [PEAK * (step / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / 6)) / 2) for step in range(STEPS)]
    assert applied == logged == pytest.approx([max(lr, FLOOR) for lr in cosine])


@pytest.mark.parametrize("schedule", [schedule.value for schedule in SchedulerType if schedule != "constant"])
def test_every_schedule_of_trainer_gets_the_floor(tmp_path, schedule):
    settings = {"learning_rate": PEAK, "lr_scheduler_type": schedule, "warmup_steps": 2, "max_steps": 6, "lengths": [4]}
    settings["lr_scheduler_kwargs"] = NEEDS.get(schedule, {})
    if schedule in ("reduce_lr_on_plateau", "greedy"):
        settings |= {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    own, _ = rates(stock_trainer("Trainer", tmp_path, [], **settings))
    floor = 0.6 * PEAK
    applied, logged = rates(stock_trainer("Trainer", tmp_path, [MinLRCallback(floor)], **settings))
    assert min(own) < floor
    assert applied == logged == pytest.approx([max(lr, floor) for lr in own])


def test_a_schedule_that_builds_on_its_last_rate_keeps_its_course(tmp_path):
    trainer = stock_trainer("Trainer", tmp_path, [MinLRCallback(FLOOR)], max_steps=STEPS)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=PEAK)
    trainer.lr_scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(trainer.optimizer, T_max=4)
    applied, logged = rates(trainer)
    expected = [max(PEAK * (1 + math.cos(math.pi * step / 4)) / 2, FLOOR) for step in range(STEPS)]
    assert applied == logged == pytest.approx(expected)


SCHEDULERS = {
    "Trainer's": lambda optimizer: None,
    "chained": lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3),
    "one cycle": lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [0, 1e-5, PEAK], total_steps=7, cycle_momentum=False
    ),
    "in the factors": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(
        optimizer, [lambda step, peak=peak: peak * min(1, step / 2) for peak in (0, 1e-5, PEAK)]
    ),
    "DeepSpeed's": lambda optimizer: pytest.importorskip("deepspeed.runtime.lr_schedules").WarmupLR(
        optimizer, 0.0, [0, 1e-5, PEAK], 3
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_no_group_is_lifted_above_its_own_peak(tmp_path, schedule):
    applied = []
    watch = At(on_pre_optimizer_step=lambda optimizer, **_: applied.append([g["lr"] for g in optimizer.param_groups]))
    trainer = stock_trainer("Trainer", tmp_path, [MinLRCallback(FLOOR), watch], warmup_steps=2, max_steps=6)
    frozen, slow, *rest = trainer.model.parameters()
    peaks = [1, 1, 1] if schedule == "in the factors" else [0, 1e-5, PEAK]
    groups = [{"params": params, "lr": lr} for params, lr in zip(([frozen], [slow], rest), peaks, strict=True)]
    trainer.optimizer = torch.optim.SGD(groups)
    trainer.lr_scheduler = SCHEDULERS[schedule](trainer.optimizer)
    before = frozen.detach().clone()
    trainer.train()
    assert torch.equal(frozen, before)
    assert [lr for step in applied for lr in step[:2]] == pytest.approx([0, 1e-5] * 6)
    assert min(step[2] for step in applied) == FLOOR


def test_a_resumed_plateau_schedule_remembers_its_peak(tmp_path):
    settings = {"learning_rate": PEAK, "lr_scheduler_type": "reduce_lr_on_plateau", "lengths": [4]}
    settings |= {"lr_scheduler_kwargs": {"mode": "max", "factor": 0.01, "patience": 0}, "metric_for_best_model": "loss"}
    settings |= {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 2}
    stock_trainer("Trainer", tmp_path, [MinLRCallback(FLOOR)], **settings).train()
    trainer = stock_trainer("Trainer", tmp_path, [MinLRCallback(FLOOR)], **settings)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert [row["learning_rate"] for row in trainer.state.log_history if "loss" in row] == [PEAK, PEAK, FLOOR, FLOOR]
