"""The progress bar, or plain lines when nobody is watching a terminal or a notebook."""

import sys
import time
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback
from transformers.utils import is_in_notebook

from hf_ext.runner.announce import duration, say_plan
from hf_ext.system.console import say

LINE_SECONDS = 60  # Without a bar: a line at least this often, and at each tenth of the run.
SMOOTHING = 0.8  # The share of the shown loss that comes from earlier steps.


class Progress(TrainerCallback):
    """The bar, or plain lines when nobody is watching a terminal or a notebook."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.bar: tqdm | None = None
        self.loss: float | None = None
        self.reward = ""  # GRPO's, as last logged
        self.first_step = 0
        self.began = self.last_line = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            say_plan(self.trainer)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.began:
            return
        self.began = self.last_line = time.monotonic()
        self.first_step = state.global_step
        watched = (sys.stderr.isatty() or is_in_notebook()) and not self.trainer.recipe.training.get("disable_tqdm")
        if state.is_world_process_zero and watched:
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self.bar = tqdm(total=state.max_steps, initial=state.global_step, bar_format=layout, dynamic_ncols=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        guard, step, now = self.trainer.guard, state.global_step, time.monotonic()
        if not guard.skipped:
            self.loss = guard.loss if self.loss is None else SMOOTHING * self.loss + (1 - SMOOTHING) * guard.loss
        left = (now - self.began) / (step - self.first_step) * (state.max_steps - step)
        status = (
            f"step {step}/{state.max_steps}  loss {guard.loss if self.loss is None else self.loss:z.3f}  {self.reward}"
            f"{self.trainer.tokens_per_second:,.0f} tokens/s  {duration(left)} left"
        )
        if self.bar is not None:
            self.bar.set_description_str(status, refresh=False)
            self.bar.update()
        elif step * 10 // state.max_steps > (step - 1) * 10 // state.max_steps or now - self.last_line > LINE_SECONDS:
            self.last_line = now
            say(status)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if logs.get("reward") is not None:
            self.reward = f"reward {logs['reward']:.3f}  "

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        if state.global_step < state.max_steps:  # The closing lines give the last one.
            when = f"at step {state.global_step}" if state.global_step else "before training"
            score = f", score {metrics['eval_score']:.3f}" if "eval_score" in metrics else ""
            say(f"Held-out loss {when}: {metrics['eval_loss']:z.3f}{score}")

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
