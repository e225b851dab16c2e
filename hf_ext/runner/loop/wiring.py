"""What every part of the loop has at hand, and the batches that it trains on."""

from typing import Any

from transformers import PrinterCallback, TrainingArguments

from hf_ext.data.order import StepBatches
from hf_ext.recipe.fields import Recipe
from hf_ext.runner.loop.divergence import DivergenceGuard
from hf_ext.runner.loop.progress import Progress
from hf_ext.runner.loop.records import Records
from hf_ext.runner.ownership import Claim
from hf_ext.system.attributes import replaced
from hf_ext.system.signals import Signals
from hf_ext.trainer.planned import PlannedTraining
from hf_ext.trainer.saving import SafeCheckpoints


class RunConfig(TrainingArguments):
    """Mixed into each objective's arguments."""

    @property
    def n_gpu(self) -> int:
        """Without a launcher, upstream would spread the batches over all GPUs with DataParallel."""
        return min(1, super().n_gpu)

    def _validate_args(self) -> None:
        # Upstream wants an evaluation at every save. The runner saves at each best step instead.
        with replaced((self, "load_best_model_at_end", False)):
            super()._validate_args()


class Wiring(PlannedTraining, SafeCheckpoints):
    arguments: type  # the class of its `args`
    control: Any
    _examples: list[Any] | None  # of the step

    def __init__(self, *, recipe: Recipe, claim: Claim, batches: StepBatches, signals: Signals, **kwargs: Any) -> None:
        super().__init__(**kwargs)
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
