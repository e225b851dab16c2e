"""A floor under any learning-rate schedule."""

from collections.abc import Iterable
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau
from transformers import TrainerCallback
from transformers.optimization import GreedyLR

from hf_ext.system.errors import UserError


class MinLRCallback(TrainerCallback):
    """Apply and log max(schedule, min_lr), warm-up included, but lift no parameter group above its own peak."""

    def __init__(self, min_lr: float = 6e-5) -> None:
        if not min_lr >= 0:
            raise UserError(f"MinLRCallback: min_lr is {min_lr}. It must be 0 or more.")
        self.min_lr = min_lr
        self._scheduled: list[float] = []
        self._floors: list[float] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, *, lr_scheduler: Any, **_: Any) -> None:
        if hasattr(lr_scheduler, "optimizer_dict"):
            raise UserError("min_lr cannot reach the schedules of a layer-wise optimizer. Choose another optim.")
        self._floors = []

    # DeepSpeed steps its optimizer inside backward, so on_pre_optimizer_step would be too late.
    def on_step_begin(
        self, args: Any, state: Any, control: Any, *, optimizer: Any, lr_scheduler: Any, **_: Any
    ) -> None:
        groups, scheduler = optimizer.param_groups, getattr(lr_scheduler, "scheduler", lr_scheduler)
        for index in range(len(self._floors), len(groups)):  # A group may be added during training.
            steps = max(state.max_steps, args.get_warmup_steps(state.max_steps))
            self._floors.append(_floor(self.min_lr, _rates(scheduler, index, groups[index], steps)))
        self._scheduled = [group["lr"] for group in groups]
        for group, floor in zip(groups, self._floors, strict=True):
            group["lr"] = max(group["lr"], floor)

    def on_optimizer_step(
        self, args: Any, state: Any, control: Any, *, optimizer: Any, lr_scheduler: Any, **_: Any
    ) -> None:
        scheduler = getattr(lr_scheduler, "scheduler", lr_scheduler)  # Accelerate's wrappers
        scheduler._last_lr = list(map(max, self._scheduled, self._floors))  # Trainer logs this next.
        # Most of torch's schedulers derive each rate from the one before, and must get their own back.
        if isinstance(scheduler, LRScheduler) and not isinstance(scheduler, LambdaLR | ReduceLROnPlateau):
            for group, lr in zip(optimizer.param_groups, self._scheduled, strict=True):
                group["lr"] = lr


def _rates(scheduler: Any, index: int, group: dict[str, Any], steps: int) -> Iterable[float]:
    """Rates that the schedule gives a group, its peak among them."""
    # torch's name for it. The optimizer's state keeps it, so a resumed run does not take a lowered rate for the peak.
    initial = group.setdefault("initial_lr", group["lr"])
    if isinstance(scheduler, LambdaLR) and index < len(scheduler.lr_lambdas):
        return (initial * scheduler.lr_lambdas[index](step) for step in range(steps + 1))
    # Cycles and DeepSpeed's warm-ups start low, and state their peaks. GreedyLR's is only a limit.
    stated = getattr(scheduler, "max_lrs", None) or getattr(scheduler, "org_lrs", [])
    return [initial, group.get("max_lr", 0), *([] if isinstance(scheduler, GreedyLR) else stated[index : index + 1])]


def _floor(min_lr: float, rates: Iterable[float]) -> float:
    peak = 0.0
    for rate in rates:
        if (peak := max(peak, float(rate))) >= min_lr:
            return min_lr
    return peak
