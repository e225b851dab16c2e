"""What every part of the loop has at hand: the run's values, its batches, and an orderly end when memory is full."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from transformers import PrinterCallback, TrainingArguments

from hf_ext.data.order import StepBatches
from hf_ext.recipe.fields import Recipe
from hf_ext.runner.announce import Progress
from hf_ext.runner.loop.divergence import DivergenceGuard
from hf_ext.runner.loop.records import Records
from hf_ext.runner.ownership import Claim
from hf_ext.step.setbacks import is_out_of_memory
from hf_ext.system.attributes import replaced
from hf_ext.system.ending import Signals
from hf_ext.system.errors import RunError
from hf_ext.system.ranks import Stranded, is_first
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

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._outliving_full_memory():
            return super().train(*args, **kwargs)

    @contextmanager
    def _outliving_full_memory(self) -> Iterator[None]:
        """Leave a smaller plan where a step cannot be repeated: inside an engine, the optimizer or an evaluation."""
        try:
            yield
        except (Exception, Stranded) as error:
            if not is_out_of_memory(error.__cause__ if isinstance(error, Stranded) else error):
                raise
            raise RunError(f"Out of memory. {self._leave_smaller_plan()}") from None

    def _leave_smaller_plan(self) -> str:
        """Returns advice. This rank cannot count on the others."""
        if not self._planner:
            if self.stock_reason:
                return "Lower per_device_train_batch_size or max_length."
            return "No step had begun. Use lora or qlora, more devices, or an engine that splits more."
        folder, ours = self.claim.folder, self.records.owns_folder
        if not (ours and folder.is_run()):
            why = "is not on this node" if ours else "still holds the run that is to be overwritten"
            return f"No smaller plan could be kept, because {folder.path} {why}. Choose another output_dir."
        longest = max((len(example.ids) for example in self._examples or ()), default=0)
        plan = replace(self._planner.smaller(longest, 1 / 2), after_failure=True)
        if is_first(f"smaller than/{self.claim.record.run_id}/{self.plan}"):
            folder.update_run(plan=asdict(plan))
        return f"Run the same command again: it will use {plan.describe()}."
