"""`logging_nan_inf_filter`, worked out on the device. Upstream reads each batch's loss back, which waits for a GPU."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_ext.system.attributes import replaced
from hf_ext.trainer.planned import PlannedTraining


class LossFilter(PlannedTraining):
    _filtering = False

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if not (self.plan and self.args.logging_nan_inf_filter):
            return super()._run_epoch(*args, **kwargs)
        with replaced((self, "_filtering", True), (self.args, "logging_nan_inf_filter", False)):
            return super()._run_epoch(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        loss = super().training_step(model, inputs, num_items_in_batch)
        if not self._filtering:
            return loss
        unlogged_steps = 1 + self.state.global_step - self._globalstep_last_logged
        return torch.where(loss.isfinite(), loss, self._tr_loss / unlogged_steps)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        # Evaluation reads the setting too, and a checkpoint stores it.
        with replaced((self.args, "logging_nan_inf_filter", self._filtering or self.args.logging_nan_inf_filter)):
            super()._maybe_log_save_evaluate(*args, **kwargs)
