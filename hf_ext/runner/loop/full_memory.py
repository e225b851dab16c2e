"""End a run that is out of memory, and leave a smaller plan for its next launch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from hf_ext.runner.loop.wiring import Wiring
from hf_ext.step.setbacks import is_out_of_memory
from hf_ext.system.errors import RunError
from hf_ext.system.ranks import Stranded, is_first


class FullMemory(Wiring):
    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._outliving_full_memory():
            return super().train(*args, **kwargs)

    @contextmanager
    def _outliving_full_memory(self) -> Iterator[None]:
        """For where a step cannot be repeated: inside an engine, the optimizer or an evaluation."""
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
