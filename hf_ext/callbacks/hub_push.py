"""Private, retried pushes to the Hub: each checkpoint in the background, and the trained model at the end."""

import shutil
import threading
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from hf_ext.console import say
from hf_ext.errors import RunError, UserError
from hf_ext.outputs.export import export_model
from hf_ext.outputs.hub import Repo, check_hub, retry_advice
from hf_ext.ranks import failing_together, from_rank_zero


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
    ) -> None:
        self.repo = Repo(repo_id, private, max_retries, token)
        self.push_at_end = push_at_end
        self._upload: threading.Thread | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.push_to_hub:
            raise UserError(
                "HubPushCallback replaces push_to_hub, which uploads whatever is in output_dir. Set push_to_hub=False."
            )
        # Trainer pickles its arguments into every checkpoint, so the token is moved out of them.
        self.repo.token, args.hub_token = self.repo.token or args.hub_token, None
        with failing_together(self.repo.id):
            if state.is_world_process_zero:
                check_hub(self.repo.id, self.repo.private, self.repo.token)

    def on_save(self, args: Any, state: Any, control: Any, *, model: Any, processing_class: Any, **_: Any) -> None:
        if self.push_at_end and control.should_training_stop:
            return
        if from_rank_zero(self._upload is not None and self._upload.is_alive()):
            say(f"Step {state.global_step} is not pushed: the upload before it is still running.")
            return
        # A copy of its own: rotation may delete the checkpoint during the upload, and a sharded one does not load.
        folder = Path(args.output_dir, "hub_upload")
        try:
            export_model(model, processing_class, folder, writes=state.is_world_process_zero)
        except RunError as error:
            say(f"Step {state.global_step} is not pushed. {error}")
            return
        if state.is_world_process_zero:
            self._upload = threading.Thread(target=self._push_checkpoint, args=(folder, state.global_step), daemon=True)
            self._upload.start()

    def on_train_end(self, args: Any, state: Any, control: Any, *, model: Any, processing_class: Any, **_: Any) -> None:
        if self._upload is not None:
            self._upload.join()  # Or an older model could land on top of the last one.
        if not self.push_at_end:
            return
        folder = Path(args.output_dir, "hub_upload")
        export_model(model, processing_class, folder, writes=state.is_world_process_zero)
        if state.is_world_process_zero:
            # An error here ends the user's script before it saves anything, so the log is kept beside the model.
            state.save_to_json(str(folder / "trainer_state.json"))
            try:
                say(f"Pushed {self.repo.upload(folder, f'Trained for {state.global_step} steps')}")
            except RunError as error:
                raise RunError(f"{error}\n{retry_advice(folder, self.repo.id, None, self.repo.private)}") from None
            shutil.rmtree(folder)

    def _push_checkpoint(self, folder: Path, step: int) -> None:
        try:
            self.repo.upload(folder, f"Checkpoint at step {step}")
        except RunError as error:
            say(f"Step {step} is not pushed, and training goes on. {error}")
        finally:
            shutil.rmtree(folder)
