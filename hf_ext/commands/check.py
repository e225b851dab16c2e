"""`hf-ext check`: what a run would do, found by the run's own code and without weights."""

import json
import math
import os
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import get_scheduler

from hf_ext.commands.check_view import show
from hf_ext.commands.findings import Findings, Schedule
from hf_ext.commands.machine import Machine
from hf_ext.data.order import StepBatches, lengths_of
from hf_ext.data.prepare import PreparedData, dump_examples
from hf_ext.data.read.formats import kind_of
from hf_ext.model.build import empty_model
from hf_ext.outputs.folder import data_paths
from hf_ext.outputs.named import check_named, inputs_of, replacing_named
from hf_ext.outputs.trained import model_arguments
from hf_ext.recipe.fields import Recipe
from hf_ext.recipe.load import changed_settings
from hf_ext.report.excerpts import spans
from hf_ext.runner.inputs import inherited_split, prepare, require_what_steers, step_batches, steps_and_warmup
from hf_ext.runner.starting_point import load_with_origins, unmerged_base
from hf_ext.step.rows.plan import shared_prefix_share
from hf_ext.system.console import say
from hf_ext.system.errors import UserError
from hf_ext.trainer.workload import example_lengths

EXAMPLES = 3
CURVE_POINTS = 100
PREFIX_EXAMPLES = 1024  # the share in common prefixes is measured on the first steps


def check(argv: list[str], as_json: bool, dump: str | None, gpus: int | None) -> None:
    recipe = load_with_origins(argv)
    if dump:
        _check_dump(Path(dump), recipe)
    earlier = inherited_split(recipe)
    if run := unmerged_base(recipe):
        say(f"A run would first merge the adapter of {run.path}. Until then its base stands in here.")
        base, tokens = model_arguments(run), recipe.model.tokenizer_name_or_path or str(run.final)
        stand_in = {"model_name_or_path": base.model_name_or_path, "model_revision": base.model_revision}
        recipe = replace(recipe, model=replace(recipe.model, **stand_in, tokenizer_name_or_path=tokens))  # type: ignore[arg-type]
    tokenizer, data = prepare(recipe, earlier)
    require_what_steers(recipe, data)
    if dump:
        with replacing_named(Path(dump)) as draft:
            count = dump_examples(data, draft)
        say(f"Wrote {count:,} examples to {dump}.")
    findings = inspect(recipe, tokenizer, data, gpus)
    if as_json:
        print(json.dumps(asdict(findings), indent=2))
    else:
        show(findings)


def _check_dump(path: Path, recipe: Recipe) -> None:
    check_named("--dump", path, inputs_of(recipe.settings) | dict.fromkeys(recipe.files, "the recipe"))
    real = os.path.realpath(path)
    for source in map(os.path.realpath, data_paths(recipe.settings)) if kind_of(real) else ():
        if Path(real).is_relative_to(source) or Path(real).match(source.replace("**/", "")) or Path(real).match(source):
            raise UserError(f"--dump {path} would be read as data, since {source} takes it in. Name another file.")


def inspect(recipe: Recipe, tokenizer: Any, data: PreparedData, gpus: int | None) -> Findings:
    machine = Machine(recipe, gpus)
    args = machine.args
    batches = step_batches(recipe, data, tokenizer, vars(args))
    batches = replace(batches, examples_per_step=machine.examples_per_step, accumulation=1)
    model = empty_model(recipe.model, tokenizer, machine.dtype)
    longest = data.summary.max_length
    if pool := data.epochs and data.epochs(None):  # A pair's answers are computed together, after one prompt.
        longest = int((lengths_of(pool) + example_lengths(pool, "rejected")).max())
    longest += recipe.settings.get("max_completion_length", 0)
    return Findings(
        name=recipe.name,
        settings=changed_settings(recipe),
        data=data.summary,
        trained_share=data.summary.trained_share,
        shared_prefix_share=_prefix_share(batches),
        examples=[spans(row, tokenizer) for row in _examples(batches, data)],
        schedule=_schedule(recipe, args, batches, machine.processes),
        parameters=sum(p.numel() for p in model.parameters()),
        trainable_parameters=sum(p.numel() for p in model.parameters() if p.requires_grad),
        memory=machine.memory(model, longest, data.eval),
    )


def _prefix_share(batches: StepBatches) -> float:
    steps = islice(batches, math.ceil(PREFIX_EXAMPLES / batches.examples_per_step))
    unpadded = [zip(step["input_ids"].tolist(), step["attention_mask"].sum(1).tolist(), strict=True) for step in steps]
    return shared_prefix_share([[ids[:length] for ids, length in step] for step in unpadded])


def _examples(batches: StepBatches, data: PreparedData) -> list[Any]:
    """Spread over the data, which is in source order. Marked answers are shown of both kinds."""
    if batches.is_stream:
        return list(islice(batches.dataset, EXAMPLES))
    rows = [batches.dataset[index] for index in _spread(len(batches.dataset), EXAMPLES)]
    if any(source.undesirable for source in data.summary.sources) and len({row["desirable"] for row in rows}) == 1:
        rows.append(next(row for row in batches.dataset if row["desirable"] != rows[0]["desirable"]))
    return rows


def _schedule(recipe: Recipe, args: Any, batches: StepBatches, processes: int) -> Schedule:
    steps, warms_up = steps_and_warmup(recipe, batches)
    peak = args.learning_rate * (processes if recipe.run.scale_lr_by_processes else 1)
    warmup = args.get_warmup_steps(steps) if warms_up else 0
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=peak)
    scheduler = get_scheduler(args.lr_scheduler_type, optimizer, warmup, steps, args.lr_scheduler_kwargs)
    # A schedule that follows the held-out loss has no formula, and is drawn flat.
    [factor] = getattr(scheduler, "lr_lambdas", [lambda _: 1])
    return Schedule(
        steps=steps,
        examples_per_step=batches.examples_per_step,
        epochs=None if batches.is_stream else steps / batches.steps_per_epoch,
        kind=args.lr_scheduler_type.value,
        learning_rate=peak,
        warmup_steps=0 if args.lr_scheduler_type.value == "constant" else warmup,
        curve=[(done + 1, max(peak * factor(done), recipe.run.min_lr or 0)) for done in _spread(steps, CURVE_POINTS)],
    )


def _spread(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
