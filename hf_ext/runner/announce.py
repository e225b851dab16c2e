"""What the terminal shows of a run: its plan, its progress and its result."""

import shlex
import shutil
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback
from transformers.trainer_pt_utils import get_model_param_count
from transformers.utils import is_in_notebook

from hf_ext.answers.exam import scorer_name
from hf_ext.export.card import loader
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.owned import read_json
from hf_ext.recipe.fields import Recipe
from hf_ext.recipe.objectives import SFT
from hf_ext.report.verdict import score_line
from hf_ext.system.console import say

LABEL_WIDTH = 9
LINE_SECONDS = 60  # Without a bar: a line at least this often, and at each tenth of the run.
SMOOTHING = 0.8  # The share of the shown loss that comes from earlier steps.


def say_plan(trainer: Any) -> None:
    recipe, claim, args, state = trainer.recipe, trainer.claim, trainer.args, trainer.state
    model, data, hardware = recipe.model, claim.record.data, claim.record.hardware
    method = {"full": "full tuning", "lora": "LoRA", "qlora": f"{model.bits}-bit QLoRA"}[model.finetune_type]
    method = "from scratch" if model.from_scratch else method
    trained = get_model_param_count(trainer.model, trainable_only=True)
    examples = "a stream" if data["streaming"] else f"{data['examples']:,} examples, {data['tokens']:,} tokens"
    schedule = args.lr_scheduler_type.value.replace("_", " ")
    scorer = f", rewarded by {scorer_name(trainer.scoring.scorer)}" if recipe.objective.samples else ""
    resumed = f", resuming from {claim.checkpoint}" if claim.checkpoint else ""
    _say_rows(
        Model=f"{model.model_name_or_path}, {method}, {trained:,} weights trained",
        Data=f"{examples}; {data['eval_examples'] or 'none'} held out",
        Method="" if recipe.objective is SFT else f"{recipe.objective.title}, beta {args.beta:g}{scorer}",
        Notes="\n".join(data["notes"]),
        Steps=f"{state.max_steps:,} of {claim.record.examples_per_step:,} {recipe.objective.example}s, "
        f"learning rate {args.learning_rate:g} ({schedule})",
        Machine=f"{hardware['devices']}, {hardware['engine']}, {hardware['precision']}",
        Plan=trainer.plan.describe() if trainer.plan else "the stock step",
        Output=f"{claim.folder.path}{resumed}",
    )


def say_result(recipe: Recipe, folder: OutputFolder, addresses: list[str]) -> None:
    metrics = folder.read_metrics()
    losses = [f"{metrics['train_loss']:z.3f} in training, on average"] if metrics.get("train_loss") else []
    if metrics.get("eval_loss") is not None:
        stages = {"initial_eval_loss": "before", "eval_loss": "after", "merged_eval_loss": "merged"}
        shown = [f"{metrics[key]:z.3f} {when}" for key, when in stages.items() if metrics.get(key) is not None]
        losses.append(f"held out {', '.join(shown)}")
    samples = read_json(folder.samples)
    scores, verdict = samples.get("scores"), samples.get("verdict")
    trained = ""
    if metrics:
        speed = f"{duration(metrics['train_runtime'])}, {metrics['tokens_per_second']:,.0f} tokens/s"
        skipped = f", {metrics['skipped_steps']} skipped" if metrics["skipped_steps"] else ""
        best = f"; step {metrics['final_step']:,} was the best" if metrics["final_step"] != metrics["steps"] else ""
        trained = f"{metrics['steps']:,} steps in {speed}{skipped}{best}"
    _say_rows(
        Trained=trained,
        Loss="; ".join(losses),
        Score=score_line(scores) if scores else "",
        Verdict="\n".join([verdict["summary"], *verdict["advice"]]) if verdict else "",
        Model=str(folder.final),
        Merged=str(folder.merged) if folder.has_merged() else "",
        Pushed=" ".join(addresses),
        Report=str(folder.report) if folder.report.exists() else "",
    )
    # Never wrapped, so that they can be copied.
    say(f"{'Try it':{LABEL_WIDTH}}{shlex.join(['hf-ext', 'chat', str(folder.path)])}")
    for number, line in enumerate(_loading_lines(recipe, str(folder.final))):
        say(f"{'' if number else 'Load it':{LABEL_WIDTH}}{line}")


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def _loading_lines(recipe: Recipe, path: str) -> list[str]:
    """One expression, whose model stops where the training answers did."""
    if recipe.model.finetune_type == "full":
        return [f"transformers.{loader(Path(path))}.from_pretrained(", f"    {path!r})"]
    return [  # PEFT would take the base's generation config.
        "peft.AutoPeftModelForCausalLM.from_pretrained(",
        f"    {path!r},",
        "    generation_config=transformers.GenerationConfig.from_pretrained(",
        f"        {path!r}))",
    ]


def _say_rows(**rows: str) -> None:
    wrapper = textwrap.TextWrapper(
        shutil.get_terminal_size().columns,
        subsequent_indent=" " * LABEL_WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
    )
    for label, text in rows.items():
        for number, line in enumerate(text.splitlines()):
            say(wrapper.fill(f"{'' if number else label:{LABEL_WIDTH}}{line}"))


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
