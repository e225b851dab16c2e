"""TensorBoard's event file, written by the thread that trains."""

import time
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.tensorflow_stub.io import gfile
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from hf_ext.system.errors import RunError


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
