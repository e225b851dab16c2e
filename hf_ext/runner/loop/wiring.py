"""What every part of the loop has at hand, and the batches that it trains on."""

from typing import Any

from transformers import PrinterCallback

from hf_ext.data.order import StepBatches
from hf_ext.recipe.fields import Recipe
from hf_ext.runner.loop.divergence import DivergenceGuard
from hf_ext.runner.loop.progress import Progress
from hf_ext.runner.loop.records import Records
from hf_ext.runner.ownership import Claim
from hf_ext.system.signals import Signals
from hf_ext.trainer import Trainer


class Wiring(Trainer):
    token_weighted = True
    control: Any

    def __init__(self, *, recipe: Recipe, claim: Claim, batches: StepBatches, signals: Signals, **kwargs: Any) -> None:
        # The planner must know the longest example of any epoch.
        super().__init__(train_dataset=batches.epochs(None) if batches.epochs else batches.dataset, **kwargs)
        self.recipe, self.claim, self.batches, self.signals = recipe, claim, batches, signals
        self.saved_plan = claim.record.plan
        self.max_example_tokens = claim.record.data["max_length"]  # The planner cannot measure a stream.
        self.guard, self.progress, self.records = DivergenceGuard(), Progress(self), Records(self)
        self.remove_callback(PrinterCallback)
        self.add_callback(self.progress)
        self.add_callback(self.records)

    def get_train_dataloader(self) -> Any:
        return self.batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader.skip(num_batches)

    def get_decay_parameter_names(self, model: Any) -> list[str]:
        if self.recipe.training.get("optim") == "adam_torch":
            return [name for name, _ in model.named_parameters()]
        return super().get_decay_parameter_names(model)
