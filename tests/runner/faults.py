"""Things that go wrong, or are watched, inside a forked run."""

import errno
import os
import resource
import signal
import sys
import threading
import time
from dataclasses import dataclass

import torch
from transformers import TrainerCallback

from hf_ext.runner import start
from hf_ext.runner.loop import step_end as trainer


@dataclass
class Fault(TrainerCallback):
    """Calling one adds it to the run's callbacks, on one rank or on all."""

    step: int = 0
    rank: int | None = None

    def __call__(self):
        if self.rank in (None, int(os.environ.get("RANK", "0"))):
            self.install()

    def install(self):
        others = start._callbacks
        start._callbacks = lambda *args: [*others(*args), self]


@dataclass
class Signal(Fault):
    """Arrives as `step` begins."""

    number: int = signal.SIGTERM
    times: int = 1

    def on_step_begin(self, args, state, control, **kwargs):
        for again in range(self.times if state.global_step + 1 == self.step else 0):
            time.sleep(0.6 * again)
            os.kill(os.getpid(), self.number)


@dataclass
class KillAfter(Fault):
    """SIGKILL, some seconds after training begins."""

    seconds: float = 0.0

    def on_train_begin(self, args, state, control, **kwargs):
        timer = threading.Timer(self.seconds, os.kill, [os.getpid(), signal.SIGKILL])
        timer.daemon = True
        timer.start()


@dataclass
class KillAtFileOperation(Fault):
    """SIGKILL, just before the `count`th time that Python opens, renames or deletes a path that holds `part`."""

    count: int = 1
    part: str = "checkpoint-"

    def on_step_end(self, args, state, control, **kwargs):
        if not self.step:
            self.step = state.global_step
            sys.addaudithook(self.watch)

    def watch(self, event, arguments):
        if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir") and self.part in str(arguments[0]):
            self.count -= 1
            if self.count == 0:
                os.write(2, f"Killed at {arguments[0]}\n".encode())
                os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class Poison(Fault):
    """From `step` to `last`, the last MLP's output or only its gradient is not finite."""

    last: int = 0
    backward: bool = False

    def on_train_begin(self, args, state, control, model=None, **kwargs):
        def spoil(module, inputs, output):
            if not module.training or not self.step <= state.global_step + 1 <= max(self.step, self.last):
                return None
            if not self.backward:
                return output * torch.nan
            output.register_hook(lambda gradient: gradient * torch.inf)

        [module for name, module in model.named_modules() if name.endswith("mlp")][-1].register_forward_hook(spoil)


class OverflowWeight(Fault):
    def on_step_end(self, args, state, control, model=None, **kwargs):
        if state.global_step == self.step:
            next(p for p in model.parameters() if p.requires_grad).data[0] = torch.inf


class FullDisk(Fault):
    """From `step` on, the system refuses to let any file grow past 20 kB."""

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


class NoSpaceForLogs(Fault):
    def on_log(self, args, state, control, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class SlowWriter(Fault):
    """This rank is half a second late with its part of each checkpoint."""

    def install(self):
        write = trainer.RunTrainer._save_rng_state
        trainer.RunTrainer._save_rng_state = lambda *arguments: (time.sleep(0.5), write(*arguments))


@dataclass
class OwnDisk(Fault):
    """This rank's relative paths lead to `folder`, as on a node that shares no file system."""

    folder: str = ""

    def install(self):
        os.chdir(self.folder)
        start.SECONDS_TO_APPEAR = 0.1


class SaveIsDue(Fault):
    """For this rank, the 15 minutes are always up."""

    def install(self):
        trainer.SAVE_SECONDS = 0


class SayCapacity(Fault):
    def install(self):
        os.environ.pop("ONEDNN_PRIMITIVE_CACHE_CAPACITY", None)  # A command in the tests' own process may have set it.
        super().install()

    def on_train_begin(self, args, state, control, **kwargs):
        print("capacity", os.environ.get("ONEDNN_PRIMITIVE_CACHE_CAPACITY"), flush=True)
