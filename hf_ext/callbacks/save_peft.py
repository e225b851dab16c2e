"""A whole, checked adapter at each checkpoint and at the end."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import TrainerCallback

from hf_ext.callbacks.caller import adapter_of, output_dir, tokenizer_of
from hf_ext.export.adapter import Adapter
from hf_ext.export.final import export_model
from hf_ext.outputs.checkpoints import Checkpoint
from hf_ext.system.console import say
from hf_ext.system.ranks import failing_together


class SavePeftModelCallback(TrainerCallback):
    """Check the adapter in each `checkpoint-N`, write it where Trainer has not, and end with `adapter_model/`."""

    def __init__(self, save_at_end: bool = True) -> None:
        self.save_at_end = save_at_end
        self._adapter: Adapter | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        self._adapter = adapter_of(model, for_checkpoint=True)
        if self._adapter is None:
            say("SavePeftModelCallback has nothing to save: the model has no PEFT adapter of its own.")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (adapter := self._adapter) is None:
            return
        checkpoint = output_dir(args, state) / f"checkpoint-{state.global_step}"
        tensors = adapter.sound_tensors()
        with failing_together(checkpoint):
            if args.should_save and adapter.fault_in(checkpoint, tensors):
                with TemporaryDirectory(dir=checkpoint, prefix=".adapter") as draft:
                    adapter.write(Path(draft), tensors)
                    files = Path(draft).rglob("adapter_*.*")
                    Checkpoint(checkpoint).replace_files({file.relative_to(draft).as_posix(): file for file in files})

    def on_train_end(
        self, args: Any, state: Any, control: Any, *, model: Any, processing_class: Any = None, **_: Any
    ) -> None:
        adapter, self._adapter = self._adapter, None  # It holds the model, which a search frees after each trial.
        if adapter is not None and self.save_at_end:
            folder = output_dir(args, state) / "adapter_model"
            export_model(model, tokenizer_of(state, processing_class), folder, writes=args.should_save)
