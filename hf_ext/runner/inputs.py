"""From a recipe to its examples and steps. It needs no weights or process group, so `hf-ext check` shares it."""

import math
from typing import Any

from hf_ext.data import PreparedData, prepare_data
from hf_ext.data.order import StepBatches
from hf_ext.engines import examples_per_step
from hf_ext.model.pretrained import context_length, load_config, load_tokenizer
from hf_ext.recipe import Recipe
from hf_ext.system.console import say
from hf_ext.system.errors import UserError

DEFAULT_MAX_LENGTH = 2048


def prepare(recipe: Recipe) -> tuple[Any, PreparedData]:
    """The tokenizer, with the chosen template on it, and the examples."""
    context = context_length(load_config(recipe.model))
    max_length = recipe.data.max_length or DEFAULT_MAX_LENGTH
    if context and max_length > context:
        if recipe.data.max_length:
            say(f"max_length {max_length:,} is more than the model takes, so {context:,} is used.")
        max_length = context
    tokenizer = load_tokenizer(recipe.model)
    data = prepare_data(
        recipe.data, tokenizer, max_length=max_length, seed=recipe.data_seed, cache_dir=recipe.model.cache_dir
    )
    if not data.eval and recipe.steered_by_evaluation:
        raise UserError(
            f"{recipe.name}: this run is steered by its held-out loss, and no rows are held out. "
            "Set eval_size or eval_dataset."
        )
    known = ["eval_loss", *(f"eval_{name}_loss" for name in data.eval if len(data.eval) > 1)]
    metric = recipe.training.get("metric_for_best_model", "loss")
    if f"eval_{metric.removeprefix('eval_')}" not in known:
        raise UserError(f'{recipe.name}: metric_for_best_model is "{metric}". Use one of {", ".join(known)}.')
    return tokenizer, data


def step_batches(recipe: Recipe, data: PreparedData, tokenizer: Any, args: Any) -> StepBatches:
    return StepBatches(
        data.train,
        examples_per_step(recipe, args),
        args.gradient_accumulation_steps,
        tokenizer.pad_token_id,
        recipe.data_seed,
        rank=args.process_index,
        world_size=args.world_size,
        order=args.train_sampling_strategy,
        drop_last=args.dataloader_drop_last,
    )


def settle_steps(recipe: Recipe, args: Any, batches: StepBatches) -> int:
    """The run's number of steps. If that is one, `args` lose their warm-up."""
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * batches.steps_per_epoch)
    if steps == 1 and args.warmup_steps and not recipe.run.min_lr:
        say("A warm-up starts from a learning rate of 0, so this run of one step goes without.")
        args.warmup_steps = 0
    return steps
