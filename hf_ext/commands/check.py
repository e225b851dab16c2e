"""`hf-ext check`: what a run would do, found by the run's own code and without weights."""

import io
import json
import math
import os
from contextlib import nullcontext, redirect_stderr
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import get_scheduler

from hf_ext.commands.check_view import show
from hf_ext.commands.findings import Findings, Memory, Schedule
from hf_ext.console import say
from hf_ext.data import PreparedData, dump_examples
from hf_ext.data.order import StepBatches
from hf_ext.data.readers import kind_of
from hf_ext.engines import machine_settings, training_arguments
from hf_ext.engines.zero import read_deepspeed
from hf_ext.errors import UserError
from hf_ext.model import empty_model
from hf_ext.model.precision import NAMES, native_dtypes
from hf_ext.outputs.folder import data_paths
from hf_ext.outputs.named import check_named, inputs_of, replacing_named
from hf_ext.outputs.report.excerpts import spans
from hf_ext.recipe import Recipe, changed_settings
from hf_ext.runner.origins import load_with_origins
from hf_ext.runner.prepare import prepare, settle_steps, step_batches
from hf_ext.step.budget import MB, budget_bytes
from hf_ext.step.memory import Workload, estimate_memory
from hf_ext.step.parts import decoder_layers
from hf_ext.step.plan import shared_prefix_share
from hf_ext.trainer.workload import chosen

EXAMPLES = 3
CURVE_POINTS = 100
PREFIX_EXAMPLES = 1024  # the share in common prefixes is measured on the first steps
ASSUMED_GPU_MB = 80_000


def check(argv: list[str], as_json: bool, dump: str | None, gpus: int | None) -> None:
    recipe = load_with_origins(argv)
    if dump:
        _check_dump(Path(dump), recipe)
    tokenizer, data = prepare(recipe)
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
    # With no launcher, a run starts one process on each GPU.
    processes = gpus or (1 if recipe.training.get("use_cpu") else max(1, torch.cuda.device_count()))
    launched = bool(gpus) or processes > 1
    # What this one process lacks, such as a launcher, says nothing about the processes of the run.
    with redirect_stderr(io.StringIO()) if launched else nullcontext():
        settings = machine_settings(recipe)
    args = _arguments(recipe, settings)
    size = (
        recipe.run.examples_per_step or args.per_device_train_batch_size * args.gradient_accumulation_steps * processes
    )
    batches = replace(step_batches(recipe, data, tokenizer, args), examples_per_step=size, accumulation=1)
    native = [torch.bfloat16] if gpus else native_dtypes(args.device)
    dtype = _likely_dtype(recipe, recipe.training if gpus else settings, native)
    model = empty_model(recipe.model, tokenizer, dtype)
    work = Workload(
        longest=data.summary.max_length if batches.is_stream else data.summary.lengths.longest,
        examples=math.ceil(size / processes),
        gpu=bool(gpus) or args.device.type == "cuda",
        dtype=dtype,
        optimizer=args.optim.value,
    )
    if chosen(args, "activation_checkpointing") is not None:
        work = replace(work, checkpointed=_checkpointed_layers(model, args))
    if launched:
        work = _sharded(work, recipe, processes)
    budget = (args.max_memory_MB or ASSUMED_GPU_MB) * MB if gpus else budget_bytes(args.device, args.max_memory_MB)
    return Findings(
        name=recipe.name,
        settings=changed_settings(recipe),
        data=data.summary,
        trained_share=data.summary.trained_share,
        shared_prefix_share=_prefix_share(batches),
        examples=[spans(row, tokenizer) for row in _examples(batches)],
        schedule=_schedule(recipe, args, batches, processes),
        parameters=sum(p.numel() for p in model.parameters()),
        trainable_parameters=sum(p.numel() for p in model.parameters() if p.requires_grad),
        memory=_memory(recipe, model, work, budget, processes),
    )


def _arguments(recipe: Recipe, settings: dict[str, Any]) -> Any:
    """Those of a single process. An automatic precision is left off, since choosing it reads the weights."""
    return training_arguments(replace(recipe, training={"bf16": False, "fp16": False} | settings), "outputs")


def _likely_dtype(recipe: Recipe, settings: dict[str, Any], native: list[torch.dtype]) -> torch.dtype:
    if settings.keys() & {"bf16", "fp16"}:
        return next((dtype for dtype, name in NAMES.items() if settings.get(name)), torch.float32)
    return torch.bfloat16 if recipe.model.dtype == "bfloat16" else next(iter(native), torch.float32)


def _checkpointed_layers(model: Any, args: Any) -> int:
    every = (args.activation_checkpointing_kwargs or {}).get("every_n_layers", 1)
    return math.ceil(len(decoder_layers(model)) / every) if args.activation_checkpointing else 0


def _sharded(work: Workload, recipe: Recipe, processes: int) -> Workload:
    zero = read_deepspeed(recipe.training.get("deepspeed") or {}).get("zero_optimization", {})
    stage = 3 if recipe.training.get("fsdp") else zero.get("stage", 0)
    offloaded = zero.get("offload_optimizer", {}).get("device", "none") != "none"
    return replace(
        work,
        optimizer="sgd" if offloaded else work.optimizer,
        state_shards=processes if stage else 1,
        weight_shards=processes if stage == 3 else 1,
        sharded=stage == 3,
    )


def _memory(recipe: Recipe, model: Any, work: Workload, budget: int, processes: int) -> Memory:
    bits = recipe.model.bits if recipe.model.finetune_type == "qlora" else None
    plan, estimate = estimate_memory(model, work, budget, bits)
    return Memory(
        device="GPU" if work.gpu else "CPU",
        devices=processes,
        precision=NAMES[work.dtype],
        parts_MB={part: round(size / MB) for part, size in asdict(estimate).items()},
        estimated_MB=plan.estimated_MB,
        budget_MB=plan.budget_MB,
        fits=estimate.total <= budget,
        token_budget=plan.token_budget,
        checkpointed_layers=plan.checkpointed_layers,
    )


def _prefix_share(batches: StepBatches) -> float:
    steps = islice(batches, math.ceil(PREFIX_EXAMPLES / batches.examples_per_step))
    unpadded = [zip(step["input_ids"].tolist(), step["attention_mask"].sum(1).tolist(), strict=True) for step in steps]
    return shared_prefix_share([[ids[:length] for ids, length in step] for step in unpadded])


def _examples(batches: StepBatches) -> list[Any]:
    """Spread over the data, which is in source order."""
    if batches.is_stream:
        return list(islice(batches.dataset, EXAMPLES))
    return [batches.dataset[index] for index in _spread(len(batches.dataset), EXAMPLES)]


def _schedule(recipe: Recipe, args: Any, batches: StepBatches, processes: int) -> Schedule:
    steps = settle_steps(recipe, args, batches)
    peak = args.learning_rate * (processes if recipe.run.scale_lr_by_processes else 1)
    warmup = args.get_warmup_steps(steps)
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
