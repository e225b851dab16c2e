"""A floor under any learning-rate schedule."""

from typing import Any

from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau
from transformers import TrainerCallback

from hf_ext.errors import UserError


class MinLRCallback(TrainerCallback):
    """Apply and log max(schedule, min_lr), warm-up included. The curve is clamped, not rescaled."""

    def __init__(self, min_lr: float = 6e-5) -> None:
        if not min_lr >= 0:
            raise UserError(f"MinLRCallback: min_lr is {min_lr}. It must be 0 or more.")
        self.min_lr = min_lr
        self._scheduled: list[float] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, *, lr_scheduler: Any, **_: Any) -> None:
        if hasattr(lr_scheduler, "optimizer_dict"):
            raise UserError("min_lr cannot reach the schedules of a layer-wise optimizer. Choose another optim.")

    # DeepSpeed steps its optimizer inside backward, so on_pre_optimizer_step would be too late.
    def on_step_begin(self, args: Any, state: Any, control: Any, *, optimizer: Any, **_: Any) -> None:
        self._scheduled = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = max(group["lr"], self.min_lr)

    def on_optimizer_step(
        self, args: Any, state: Any, control: Any, *, optimizer: Any, lr_scheduler: Any, **_: Any
    ) -> None:
        scheduler = getattr(lr_scheduler, "scheduler", lr_scheduler)  # Accelerate's wrappers
        scheduler._last_lr = [max(lr, self.min_lr) for lr in self._scheduled]  # Trainer logs this next.
        # Most of torch's schedulers derive each rate from the one before, and must get their own back.
        if isinstance(scheduler, LRScheduler) and not isinstance(scheduler, LambdaLR | ReduceLROnPlateau):
            for group, lr in zip(optimizer.param_groups, self._scheduled, strict=True):
                group["lr"] = lr
