"""Private, retried pushes to the Hub: each checkpoint in the background, and the trained model at the end."""

import os
import threading
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, TrainerCallback

from hf_ext.callbacks.caller import adapter_of, is_trial, tokenizer_of
from hf_ext.engines.tensors import unwrap
from hf_ext.export.adapter import has_adapter_layers
from hf_ext.export.base_files import Origin
from hf_ext.export.final import export_model
from hf_ext.export.parcel import LOG, STAGED, pack
from hf_ext.export.push import retry_advice
from hf_ext.export.repo import Repo, check_hub
from hf_ext.outputs import owned
from hf_ext.system.console import say
from hf_ext.system.errors import RunError, UserError
from hf_ext.system.ranks import failing_together, from_rank_zero


class HubPushCallback(TrainerCallback):
    """Push the model's own files from rank 0. They are staged in `hub_upload/`, which stays if the last push fails."""

    def __init__(
        self,
        repo_id: str,
        private: bool = True,
        max_retries: int = 5,
        *,
        token: str | None = None,
        push_at_end: bool = True,
        origin: Origin | None = None,
    ) -> None:
        self.repo = Repo(repo_id, private, max_retries, token)
        self.push_at_end, self.origin = push_at_end, origin

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        if args.push_to_hub:
            raise UserError(
                "HubPushCallback replaces push_to_hub, which uploads whatever is in output_dir. Set push_to_hub=False."
            )
        # Trainer pickles its arguments into every checkpoint, so the token is moved out of them.
        self.repo.token, args.hub_token = self.repo.token or args.hub_token, None
        if is_trial(state):
            say(f"A trial of a hyperparameter search is not pushed to {self.repo.id}. A later train() is.")
            return
        model = unwrap(model)
        if not adapter_of(model) and (not isinstance(model, PreTrainedModel) or has_adapter_layers(model)):
            raise UserError(
                f"HubPushCallback: nothing could load this {type(model).__name__} from the Hub. Give Trainer a "
                "PreTrainedModel or a PeftModel, with any adapter on the whole of it, or remove the callback."
            )
        with failing_together(self.repo.id):
            if state.is_world_process_zero:
                check_hub(self.repo.id, self.repo.private, self.repo.token)

    def on_save(self, args: Any, state: Any, control: Any, *, model: Any, processing_class: Any, **_: Any) -> None:
        if is_trial(state) or (self.push_at_end and control.should_training_stop):
            return
        if from_rank_zero(bool(_uploads())):
            say(f"Step {state.global_step} is not pushed: the upload before it is still running.")
            return
        # A copy of its own: rotation may delete the checkpoint during the upload, and a sharded one does not load.
        folder = Path(args.output_dir, STAGED)
        try:
            self._stage(model, processing_class, state, folder)
        except RunError as error:
            say(f"Step {state.global_step} is not pushed. {error}")
            return
        if state.is_world_process_zero:
            _Upload(target=self._push_checkpoint, args=(folder, state.global_step), daemon=True).start()

    def on_train_end(self, args: Any, state: Any, control: Any, *, model: Any, processing_class: Any, **_: Any) -> None:
        for upload in _uploads():
            upload.join()  # Or an older model could land on top of the last one.
        if is_trial(state) or not self.push_at_end:
            return
        folder = Path(args.output_dir, STAGED)
        self._stage(model, processing_class, state, folder)
        if state.is_world_process_zero:
            self._push_last(folder, state)

    def _stage(self, model: Any, processing_class: Any, state: Any, folder: Path) -> None:
        tokenizer = tokenizer_of(state, processing_class)
        export_model(model, tokenizer, folder, writes=state.is_world_process_zero, origin=self.origin)

    def _push_last(self, folder: Path, state: Any) -> None:
        # An error here ends the user's script before it saves anything, so the log is kept beside the model.
        if not os.path.lexists(folder / LOG):
            state.save_to_json(str(folder / LOG))
            owned.write_listing(folder, [*owned.read_listing(folder)["checksums"], LOG])
        parcel = pack(folder)
        try:
            address, _ = self.repo.upload(parcel, f"Trained for {state.global_step} steps")
        except RunError as error:
            raise RunError(f"{error}\n{retry_advice(folder, self.repo.id, None, self.repo.private)}") from None
        say("\n".join([f"Pushed {address}", *parcel.notes]))
        owned.remove_folder(folder)

    def _push_checkpoint(self, folder: Path, step: int) -> None:
        try:
            self.repo.upload(pack(folder), f"Checkpoint at step {step}")
        except RunError as error:
            say(f"Step {step} is not pushed, and training goes on. {error}")
        finally:
            owned.remove_folder(folder)


class _Upload(threading.Thread):
    """A checkpoint's. It outlives an interrupted train(), so the next one must know of it, whatever its callback."""


def _uploads() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if isinstance(thread, _Upload)]
