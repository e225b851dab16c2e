"""Keep values that are not finite away from the weights and the checkpoints."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from hf_ext.system.console import say
from hf_ext.system.errors import RunError
from hf_ext.system.ranks import gather_numbers

MAX_SKIPS = 5
MAX_SCALER_SKIPS = 40  # fp16's loss scale halves at each, so by then no scale is small enough.


class Diverged(RunError):
    def __str__(self) -> str:
        return f"Training diverged: {self.args[0]}. Lower learning_rate, or train in bf16 or float32 if this was fp16."


class DivergenceGuard:
    """Judges each step between its backward pass and its update, with one read from the device."""

    def __init__(self) -> None:
        self.loss = math.nan  # of the last step, over all ranks
        self.skipped = False  # whether the last step was
        self._logged_so_far = 0.0
        self._skips = self._scaler_skips = 0

    def inspect(self, trainer: Any, unlogged_loss: torch.Tensor, grad_norm: Any) -> float:
        """`unlogged_loss` is this rank's sum over the steps since `restart`. Returns the gradient's norm."""
        if hasattr(grad_norm, "full_tensor"):
            grad_norm = grad_norm.full_tensor()
        if torch.is_tensor(grad_norm):
            values = torch.stack([unlogged_loss, grad_norm.reshape(()).to(unlogged_loss)]).tolist()
        else:
            values = [unlogged_loss.item(), grad_norm or 0.0]
        total, norm = gather_numbers(values).mean(0).tolist()
        self.loss, self._logged_so_far = total - self._logged_so_far, total

        overflowed = math.isfinite(self.loss) and not math.isfinite(norm)
        scaled = overflowed and trainer.args.fp16
        self.skipped = not math.isfinite(self.loss) or (overflowed and not scaled)
        self._skips = self._skips + 1 if self.skipped else 0
        self._scaler_skips = self._scaler_skips + 1 if scaled else 0
        if self.skipped:
            # An optimizer passes over parameters without a gradient. DeepSpeed has skipped its own update by now.
            trainer.model.zero_grad(set_to_none=True)
            step = trainer.state.global_step + 1
            say(f"Step {step} was skipped: its loss is {self.loss:.4g} and its gradient norm {norm:.4g}.")
        return norm

    @property
    def in_streak(self) -> bool:
        """Whether the last step made no update, be it the guard or fp16's scaler that skipped it."""
        return bool(self._skips or self._scaler_skips)

    def restart(self) -> None:
        """Trainer has logged its sum of losses, and starts a new one."""
        self._logged_so_far = 0.0

    def stop_if_diverged(self, step: int) -> None:
        if self._skips >= MAX_SKIPS or self._scaler_skips >= MAX_SCALER_SKIPS:
            first = step - max(self._skips, self._scaler_skips) + 1
            raise Diverged(f"from step {first} to step {step} no loss and gradient were both finite")


class LastGood:
    """The checkpoints that rotation must spare, kept in `run_state` so that they hold across launches.

    Finite weights can give a loss that is not. So a checkpoint is good once a step or an evaluation has shown it.
    """

    def __init__(self, run_state: dict[str, Any], folders: list[Path]) -> None:
        self.steps: dict[str, int] = run_state.setdefault("checkpoints", {})
        self.folders = folders

    def note_save(self, step: int, in_streak: bool) -> None:
        self.steps["newest"] = step
        if not in_streak:
            self.steps["untried"] = step

    def vouch(self) -> int | None:
        """The newest checkpoint's weights have done well. Returns its step, if that is news."""
        if (step := self.steps.pop("newest", None)) is not None:
            self.steps.pop("untried", None)
            self.steps["good"] = step
        return step

    def spares(self, step: int) -> bool:
        return step in (self.steps.get("good"), self.steps.get("untried"))

    def advice(self) -> str:
        good, untried = self._path("good"), self._path("untried")
        start = "a new run can start from its weights, with model_name_or_path or adapter_name_or_path"
        text = f"The last good checkpoint is {good}: {start}." if good else "No checkpoint is known to be good."
        return f"{text} {untried} is kept, but no good step has followed it." if untried else text

    @contextmanager
    def named(self) -> Iterator[None]:
        """Add the way back to a divergence's message."""
        try:
            yield
        except Diverged as error:
            raise RunError(f"{error} {self.advice()}") from None

    def _path(self, role: str) -> Path | None:
        paths = (folder / f"checkpoint-{self.steps.get(role)}" for folder in self.folders)
        return next((path for path in paths if path.is_dir()), None)


def skip_bad_steps(engine: Any) -> None:
    """DeepSpeed updates inside the backward pass, before the guard has its say, and does not always look first."""
    if hasattr(engine.optimizer, "check_grad_overflow"):  # ZeRO-1 and ZeRO-2
        engine.optimizer.check_grad_overflow = True
    elif engine.optimizer is engine.basic_optimizer:  # no ZeRO, in fp32
        engine.optimizer.register_step_pre_hook(_drop_bad_gradient)


def _drop_bad_gradient(optimizer: Any, *_: Any) -> None:
    grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    optimizer.overflow = not torch.nn.utils.get_total_norm(grads).isfinite()
    if optimizer.overflow:
        optimizer.zero_grad(set_to_none=True)


def check_weights(model: Any, step: int) -> None:
    """A finite gradient can still overflow a weight, so this comes before every save."""
    # Under ZeRO-3 and FSDP each rank looks at its own shards.
    shards = [getattr(p, "ds_tensor", p).detach() for p in model.parameters() if p.requires_grad]
    shards = [shard.to_local() if hasattr(shard, "to_local") else shard for shard in shards]
    largest = torch.nn.utils.get_total_norm([shard for shard in shards if shard.numel()], math.inf)
    if not gather_numbers([largest.item()]).isfinite().all():
        raise Diverged(f"after step {step} some weights are not finite, so they were not saved")
