"""From a recipe to its examples and steps. It needs no weights or process group, so `hf-ext check` shares it."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from hf_ext.data import format1
from hf_ext.data.order import StepBatches
from hf_ext.data.prepare import PreparedData, prepare_data
from hf_ext.data.questions import require_answers
from hf_ext.data.split import EarlierSplit
from hf_ext.data.whole_steps import WholeSteps
from hf_ext.engines.settings import LARGEST_BATCH, examples_per_step
from hf_ext.model.identity import at_commits, newest_commits
from hf_ext.model.pretrained import context_length, load_config, load_tokenizer
from hf_ext.outputs.folder import data_paths
from hf_ext.recipe.fields import Recipe
from hf_ext.recipe.objectives import SFT
from hf_ext.recipe.values import SCORER_NAMES
from hf_ext.runner.ownership import runs_to_go_on_with
from hf_ext.runner.starting_point import continued_run, merge_base
from hf_ext.system.console import say
from hf_ext.system.errors import UserError
from hf_ext.system.launcher import own_rank, rank_count

DEFAULT_MAX_LENGTH = 2048


@dataclass(frozen=True)
class Inputs:
    commits: dict[str, str]  # for each key that names a repo on the Hub
    tokenizer: Any
    data: PreparedData


def prepare(recipe: Recipe, earlier: EarlierSplit | None) -> tuple[Any, PreparedData]:
    """The tokenizer, with the chosen template on it, and the examples."""
    context = context_length(load_config(recipe.model))
    max_length = recipe.data.max_length or DEFAULT_MAX_LENGTH
    if context and max_length > context:
        if recipe.data.max_length:
            say(f"max_length {max_length:,} is more than the model takes, so {context:,} is used.")
        max_length = context
    tokenizer = load_tokenizer(recipe.model)
    data = prepare_data(
        recipe.data,
        tokenizer,
        max_length=max_length,
        seed=recipe.data_seed,
        cache_dir=recipe.model.cache_dir,
        earlier=earlier,
    )
    return tokenizer, data


def require_what_steers(recipe: Recipe, data: PreparedData) -> None:
    if not data.eval and recipe.steered_by_evaluation:
        raise UserError(
            f"{recipe.name}: this run is steered by its held-out loss, and no rows are held out. "
            "Set eval_size or, if the data has very few distinct prompts, eval_dataset."
        )
    if recipe.objective.samples and recipe.run.scorer in (None, *SCORER_NAMES):
        require_answers(data.prompts.read(most=100))
    known = ["eval_loss", *(f"eval_{name}_loss" for name in data.eval if len(data.eval) > 1)]
    known += ["eval_score"] if data.questions else []
    if (recipe.run.scorer or recipe.steered_by_score) and data.eval and not data.questions:
        raise UserError(
            f"{recipe.name}: no held-out row is a prompt with a whole answer, so there is no score. "
            "Remove scorer and metric_for_best_model, or raise max_length if answers are cut."
        )
    by_marks = recipe.steered_by_score and not recipe.run.scorer and recipe.objective.example == "marked answer"
    if by_marks and len({mark for rows in data.eval.values() for mark in rows["desirable"]}) == 1:
        raise UserError(f"{recipe.name}: all held-out answers have one mark, so there is no score. Raise eval_size.")
    metric = recipe.training.get("metric_for_best_model", "loss")
    if f"eval_{metric.removeprefix('eval_')}" not in known:
        raise UserError(f'{recipe.name}: metric_for_best_model is "{metric}". Use one of {", ".join(known)}.')


def prepare_pinned(recipe: Recipe) -> Inputs:
    """With the commits and the held-out rows of an earlier run if they give that run's data, or else anew."""
    merge_base(recipe)
    if not (inputs := _of_earlier_run(recipe)):
        commits = newest_commits(recipe.model)
        inputs = Inputs(commits, *prepare(_at_commits(recipe, commits), inherited_split(recipe)))
    require_what_steers(recipe, inputs.data)
    return inputs


def _of_earlier_run(recipe: Recipe) -> Inputs | None:
    stranded = None
    for folder in runs_to_go_on_with(recipe):
        record = folder.read_run()
        goes_on = record.format_version == 1 and (recipe.run.extend or not record.trained)
        files = [
            [os.path.abspath(path) for path in data_paths(each)] for each in (folder.read_recipe(), recipe.settings)
        ]
        must_match = goes_on and files[0] == files[1]
        pinned = _at_commits(recipe, record.commits)
        try:
            tokenizer, data = prepare(pinned, EarlierSplit(folder))
        except UserError as error:
            raise format1.refusal(folder, error) if must_match else error from None
        if record.has_data(data.fingerprint, asdict(data.summary)):
            if goes_on and not format1.is_read_as_then(record, data.summary, tokenizer.chat_template):
                raise format1.refusal(folder)
            return Inputs(record.commits or newest_commits(recipe.model), tokenizer, data)
        stranded = folder if must_match else stranded
    if stranded:
        raise format1.refusal(stranded)
    return None


def inherited_split(recipe: Recipe) -> EarlierSplit | None:
    return EarlierSplit(run, own=False) if (run := continued_run(recipe)) else None


def _at_commits(recipe: Recipe, commits: dict[str, str]) -> Recipe:
    try:
        load_config(model := at_commits(recipe.model, commits))
    except UserError as error:
        if not commits:
            raise
        raise UserError(
            f"An earlier run with these settings began on commit {' and '.join(commits.values())}, which cannot be "
            f"had now. To start anew on the newest, choose another output_dir. {error}"
        ) from error
    return replace(recipe, model=model)


def in_even_batches(recipe: Recipe, processes: int) -> Recipe:
    """With its step as batch x accumulation, which TRL's trainers count in answers and need to come out even."""
    if recipe.objective is SFT:
        return recipe
    training, size, copies = recipe.training, recipe.run.examples_per_step, recipe.settings.get("num_generations", 1)
    if not size:
        if (answers := examples_per_step(recipe, training) // rank_count() * processes) % copies:
            raise UserError(
                f"{recipe.name}: batch x accumulation x processes is {answers} answers, which are no whole number of "
                f"groups of num_generations {copies}. Set examples_per_step, which counts prompts."
            )
        return recipe
    share, rest = divmod(size * copies, processes)
    if rest:
        raise UserError(
            f"{recipe.name}: {recipe.data.objective} needs the same share of a step for each of the {processes} "
            f"processes, and examples_per_step is {size}. Make it {-(-size // processes) * processes}."
        )
    # KTO's KL term is that of all processes' batches. As the whole step, those are the same rows on any machine.
    most = training.get("per_device_train_batch_size", max(LARGEST_BATCH, copies))
    most = share if recipe.objective.example == "marked answer" else most
    batch = max(rows for rows in range(1, most + 1) if share % rows == 0)
    cut = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": share // batch}
    return replace(recipe, run=replace(recipe.run, examples_per_step=None), training=training | cut)


def step_batches(recipe: Recipe, data: PreparedData, tokenizer: Any, settings: Mapping[str, Any]) -> StepBatches:
    """`settings` are the keywords of TrainingArguments, as fitted to this machine."""
    copies, repeats = (recipe.settings.get(key, 1) for key in ("num_generations", "num_iterations"))
    whole = partial(WholeSteps, objective=recipe.objective, copies=copies, repeats=repeats)
    return (StepBatches if recipe.objective is SFT else whole)(
        data.train,
        recipe.run.examples_per_step or examples_per_step(recipe, settings) // copies,
        settings["gradient_accumulation_steps"],
        tokenizer.pad_token_id,
        recipe.data_seed,
        rank=own_rank(),
        world_size=rank_count(),
        order=settings.get("train_sampling_strategy", "random"),
        epochs=data.epochs,
        drop_last=settings.get("dataloader_drop_last", False),
    )


def steps_and_warmup(recipe: Recipe, batches: StepBatches) -> tuple[int, float]:
    """The run's number of steps, and its `warmup_steps`."""
    training = recipe.training
    steps = training.get("max_steps") or math.ceil(training["num_train_epochs"] * batches.steps_per_epoch)
    if steps == 1 and training.get("warmup_steps") and not recipe.run.min_lr:
        say("A warm-up starts from a learning rate of 0, so this run of one step goes without.")
        return steps, 0
    return steps, training.get("warmup_steps", 0)
