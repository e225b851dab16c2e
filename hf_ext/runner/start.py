"""Set a run up: its folder, its Trainer and its callbacks."""

import os
import platform
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback

from hf_ext import engines
from hf_ext.callbacks import HubPushCallback, MinLRCallback, NEFTuneCallback, SavePeftModelCallback
from hf_ext.data import PreparedData
from hf_ext.export.origin import origin_in_recipe
from hf_ext.export.repo import check_hub
from hf_ext.model.identity import local_weights
from hf_ext.outputs.folder import RunRecord
from hf_ext.recipe import Recipe
from hf_ext.runner.inputs import settle_steps, step_batches
from hf_ext.runner.ownership import Claim, claim_folder
from hf_ext.runner.resume import contents, refuse_other_engine, refuse_other_stage
from hf_ext.runner.run_trainer import RunTrainer
from hf_ext.runner.starting_point import refuse_unlike_stock
from hf_ext.runner.trackers import direct_trackers, start_trackers
from hf_ext.system.console import is_rank_zero, say
from hf_ext.system.errors import UserError
from hf_ext.system.patience import however_long
from hf_ext.system.ranks import failing_together, from_rank_zero
from hf_ext.system.signals import Signals
from hf_ext.trainer import TrainingArguments

SECONDS_TO_APPEAR = 90  # NFS can remember for a minute that a file was absent.
_LIBRARIES = ("hf_ext", "torch", "transformers", "peft", "accelerate", "datasets", "bitsandbytes", "deepspeed")


@contextmanager
def open_folder(recipe: Recipe, commits: dict[str, str], data: PreparedData) -> Iterator[Claim]:
    """The ranks meet. Rank 0 chooses the folder and the checkpoint, and holds the lock."""
    engines.join_ranks(recipe.training)
    record = RunRecord(
        run_id=uuid.uuid4().hex[:12],
        name=recipe.name,
        data_fingerprint=data.fingerprint,
        lists_files=True,
        unexpanded=recipe.unexpanded,
        data=asdict(data.summary),
        versions=_versions(),
        hardware={"processes": int(os.environ.get("WORLD_SIZE", "1"))},
    ).at_commits(commits)
    with ExitStack() as held:
        claim: Any = None
        with failing_together("The output folder"), however_long():  # It checksums the checkpoint to resume.
            if is_rank_zero():
                record.local_weights, record.contents = local_weights(recipe.model), contents(recipe)
                claim = claim_folder(recipe, record, held)
                if not claim.record.trained:
                    _check_repos(recipe)
                    start_trackers(recipe, claim, held)
        claim = from_rank_zero(claim)
        if recipe.training.get("save_strategy") != "no":
            with failing_together("The output folder"):
                _require_shared(claim)
        yield claim


def training_arguments(recipe: Recipe, output_dir: str | Path, rows: Iterable[Any] = ()) -> Any:
    settings = engines.settle_settings(recipe, rows)
    try:
        return TrainingArguments(**{**settings, "output_dir": str(output_dir)})
    except ValueError as error:
        raise UserError(f"{recipe.name}: {error}") from error


def run_arguments(recipe: Recipe, claim: Claim, data: PreparedData) -> Any:
    """TrainingArguments for this machine, with the runner's own evaluation settings."""
    args = training_arguments(recipe, claim.folder.path, data.train)
    if claim.checkpoint:
        refuse_other_engine(claim.checkpoint, "DeepSpeed" if args.deepspeed else "FSDP" if args.fsdp else "Trainer")
        refuse_other_stage(claim.checkpoint, engines.engine_name(args))
    claim.record.examples_per_step = engines.examples_per_step(recipe, args)
    claim.record.hardware |= {
        "devices": engines.describe_devices(args),
        "engine": engines.engine_name(args),
        "precision": "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32",
    }
    args.max_length = data.summary.max_length  # The planner cannot measure a stream.
    args.eval_on_start = bool(data.eval) and claim.checkpoint is None and recipe.training.get("eval_on_start", True)
    if not data.eval and args.eval_strategy != "no":
        say("No rows are held out, so nothing is evaluated.")
        args.eval_strategy = type(args.eval_strategy).NO
    if recipe.run.early_stopping_patience or args.save_strategy == "best":
        args.metric_for_best_model = args.metric_for_best_model or "eval_loss"
        args.greater_is_better = bool(args.greater_is_better)
    if recipe.run.early_stopping_patience and args.save_strategy != "no":
        args.load_best_model_at_end = recipe.training.get("load_best_model_at_end", True)
    return args


def build_trainer(
    recipe: Recipe, claim: Claim, model: Any, tokenizer: Any, data: PreparedData, args: Any, signals: Signals
) -> RunTrainer:
    batches = step_batches(recipe, data, tokenizer, args)
    steps = settle_steps(recipe, args, batches)
    trainer = RunTrainer(
        recipe=recipe,
        claim=claim,
        batches=batches,
        held_out=data.eval,
        signals=signals,
        model=model,
        args=args,
        processing_class=tokenizer,
        callbacks=list(_callbacks(recipe)),
        optimizer_cls_and_kwargs=engines.optimizer_override(recipe, args),
    )
    direct_trackers(trainer, recipe, claim)
    if claim.checkpoint:
        refuse_unlike_stock(claim.checkpoint, model, steps)
    return trainer


def _callbacks(recipe: Recipe) -> Iterator[TrainerCallback]:
    run = recipe.run
    if run.neftune_noise_alpha:
        yield NEFTuneCallback(run.neftune_noise_alpha)
    if run.min_lr:
        yield MinLRCallback(run.min_lr)
    if run.early_stopping_patience:
        yield EarlyStoppingCallback(run.early_stopping_patience)
    if recipe.model.finetune_type != "full":
        yield SavePeftModelCallback(save_at_end=False)
    if run.push_to_hub and run.hub_model_id and run.hub_strategy == "every_save":
        yield HubPushCallback(
            run.hub_model_id,
            run.hub_private_repo,
            run.hub_max_retries,
            token=run.hub_token,
            push_at_end=False,
            origin=origin_in_recipe(recipe.model),
        )


def _require_shared(claim: Claim) -> None:
    """A checkpoint that is spread over the nodes' own disks would look whole, and could not be resumed."""
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while time.monotonic() < deadline:
        with suppress(UserError, OSError):
            if claim.folder.read_run().run_id == (claim.earlier_run or claim.record.run_id):
                return
        time.sleep(0.5)
    raise UserError(
        f"Rank {os.environ.get('RANK')} on {platform.node()} does not see rank 0's {claim.folder.path}, so its "
        "checkpoints could not be resumed. Put output_dir on a file system that all nodes share, "
        'or set save_strategy to "no".'
    )


def _check_repos(recipe: Recipe) -> None:
    run = recipe.run
    for repo in filter(None, (run.hub_model_id, run.hub_merged_model_id) if run.push_to_hub else ()):
        check_hub(repo, run.hub_private_repo, run.hub_token)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
