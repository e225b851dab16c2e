"""TensorBoard, Weights & Biases and the like: one curve for all launches of a run, and nothing private."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.tensorflow_stub.io import gfile
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary
from transformers import PreTrainedConfig, TrainerCallback
from transformers.integrations import INTEGRATION_TO_CALLBACK, TensorBoardCallback, get_available_reporting_integrations

from hf_ext.export.public import public_settings, source_names, without_paths
from hf_ext.recipe.fields import Recipe
from hf_ext.runner.ownership import Claim
from hf_ext.system.attributes import replaced
from hf_ext.system.errors import RunError, UserError

# These tell a tracker where to log, so it gets them as they are.
_ADDRESSES = ("project", "trackio_", "hub_private_repo")
# W&B would send the terminal's text, the command line, the working folder, the script and its git remote.
_WANDB_SETTINGS: dict[str, Any] = {
    "console": "off",
    "save_code": False,
    "x_save_requirements": False,
    **dict.fromkeys(["x_disable_meta", "disable_code", "disable_git", "disable_job_creation"], True),
}


def start_trackers(recipe: Recipe, claim: Claim, held: ExitStack) -> None:
    """Rank 0 calls this before the model is loaded. They end when `held` closes."""
    names = recipe.training["report_to"]
    names = get_available_reporting_integrations() if "all" in names else names
    if set(names) - {"tensorboard"}:
        held.enter_context(replaced((sys, "argv", ["hf-ext"])))  # Trackers record the command line.
    if "wandb" in names:
        _start_wandb(recipe, claim, held)


def direct_trackers(trainer: Any, recipe: Recipe, claim: Claim) -> None:
    callbacks = trainer.callback_handler.callbacks
    for index, callback in enumerate(callbacks):
        if isinstance(callback, tuple(INTEGRATION_TO_CALLBACK.values())):
            callbacks[index] = _Discreet(callback, recipe, claim)


class _Discreet:
    """Stands before one of upstream's trackers, and shows it no local path and no variable's value."""

    def __init__(self, tracker: TrainerCallback, recipe: Recipe, claim: Claim) -> None:
        self.tracker, self.recipe, self.claim = tracker, recipe, claim
        names = source_names(recipe.settings, claim.record)
        self.metrics = {f"eval_{own}_loss": f"eval_{public}_loss" for own, public in names.items()}

    def __getattr__(self, event: str) -> Any:
        return getattr(self.tracker, event)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Here trackers record the arguments and the model's configs."""
        own_writer = isinstance(self.tracker, TensorBoardCallback) and state.is_world_process_zero
        if own_writer:
            # One folder for all launches, so that a resumed run is one curve.
            folder = self.logging_dir or str(self.claim.folder.runs / self.claim.record.run_id)
            vars(self.tracker).update(logging_dir=folder, tb_writer=EventWriter(folder, state.global_step))
        model = kwargs["model"]
        owners = [args, *_configs(model.config), *getattr(model, "peft_config", {}).values()]
        with replaced(*(change for owner in owners for change in self._changes(owner))):
            self.tracker.on_train_begin(args, state, control, **kwargs)
        # The writer has dropped this step too, since a launch that reached the end may have logged more under it.
        for row in state.log_history if own_writer else ():
            if row["step"] == state.global_step:
                self.on_log(args, state, control, logs={key: row[key] for key in row if key != "step"}, **kwargs)

    def on_log(self, args: Any, state: Any, control: Any, *, logs: dict[str, Any], **kwargs: Any) -> None:
        logs = {self.metrics.get(key, key): value for key, value in logs.items()}
        self.tracker.on_log(args, state, control, logs=logs, **kwargs)

    def _changes(self, owner: Any) -> Iterator[tuple[Any, str, Any]]:
        settings, variables = self.recipe.settings, self.recipe.unexpanded
        public = public_settings(settings, variables)
        # A config has its own name for a setting such as the base.
        texts = {settings[key]: public[key] for key in variables if isinstance(settings[key], str)}
        texts |= self.metrics | {own[5:]: shown[5:] for own, shown in self.metrics.items()}
        for name, value in vars(owner).items():
            key = next((key for key in (name, f"lora_{name}") if key in variables), None)
            shown = texts.get(value, value) if type(value) is str else value
            shown = public[key] if key else without_paths(name, shown)
            if shown is not value and not name.startswith(_ADDRESSES):
                yield owner, name, shown


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            yield from _configs(part)


def _start_wandb(recipe: Recipe, claim: Claim, held: ExitStack) -> None:
    """Upstream's callback logs to the run that is open. Under our id, a resumed run is one run there too."""
    import wandb

    if "WANDB_SERVICE" not in os.environ:  # Its helper process is about to start, and would stay.
        held.callback(wandb.teardown)
    public = public_settings(recipe.settings, recipe.unexpanded)
    try:
        run = wandb.init(
            project=recipe.run.wandb_project or os.environ.get("WANDB_PROJECT", "hf_ext"),
            entity=recipe.run.wandb_entity,
            name=public.get("run_name", f"{recipe.name}-{claim.record.run_id}"),
            id=claim.record.run_id,
            resume="allow",
            dir=os.environ.get("WANDB_DIR", claim.folder.path),
            config={"recipe": public},
            settings=wandb.Settings(**_WANDB_SETTINGS),
        )
    except wandb.Error as error:
        raise UserError(f"report_to wandb: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
    held.callback(run.finish)


class EventWriter:
    """What TensorBoardCallback uses of SummaryWriter, whose thread dies on a full disk and may leave it waiting."""

    def __init__(self, folder: str, first_step: int) -> None:
        """Readers drop what earlier launches wrote for `first_step` and later."""
        self.folder, self.first_step = folder, first_step
        # Readers go through the files in the order of their names.
        self.path = f"{folder}/events.out.tfevents.{time.time_ns() // 10**9}.{time.time_ns() % 10**9:09}"
        self._file: Any = None
        self._steps: dict[str, int] = {}  # the last of each tag
        self._add(file_version="brain.Event:2")
        for _ in range(2):  # Some readers pass over the first that they see.
            self._add(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        if self._steps.get(tag) != step:  # The epoch comes with the loss, and again with the evaluation.
            self._steps[tag] = step
            self._add(step=step, summary=summary.scalar(tag, value))

    def add_text(self, tag: str, text: str, step: int = 0) -> None:
        if step >= self.first_step:
            self._add(step=step, summary=summary.text(tag, text))

    def flush(self) -> None:
        self._add()

    close = flush

    def _add(self, **event: Any) -> None:
        try:
            if self._file is None:
                gfile.makedirs(self.folder)
                self._file = gfile.GFile(self.path, "wb")
            if event:
                RecordWriter(self._file).write(Event(wall_time=time.time(), **event).SerializeToString())
            else:
                self._file.flush()
        except OSError as error:
            raise RunError(
                f"TensorBoard's log in {self.folder} could not be written: {error.strerror}. "
                "If the disk is full, make room and run the same command again."
            ) from None
