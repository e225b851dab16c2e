"""What the terminal says before the first step and after the last."""

import shlex
import shutil
import textwrap
from pathlib import Path
from typing import Any

from transformers.trainer_pt_utils import get_model_param_count

from hf_ext.answers.exam import scorer_name
from hf_ext.export.card import loader
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.owned import read_json
from hf_ext.recipe.fields import Recipe
from hf_ext.recipe.objectives import SFT
from hf_ext.report.verdict import score_line
from hf_ext.system.console import say

LABEL_WIDTH = 9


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
