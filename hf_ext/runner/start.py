"""Set a run up: its folder, its Trainer and its callbacks."""

import platform
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, fields, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback

from hf_ext.answers.exam import load_scorer
from hf_ext.callbacks import HubPushCallback, MinLRCallback, NEFTuneCallback, SavePeftModelCallback
from hf_ext.engines.devices import describe_devices, engine_name, join_ranks
from hf_ext.engines.settings import optimizer_override, settle_settings
from hf_ext.export.base_files import origin_of_run
from hf_ext.export.merge import require_mergeable
from hf_ext.export.repo import check_hub
from hf_ext.model.build import load_model
from hf_ext.model.identity import at_commits, local_weights
from hf_ext.outputs.folder import RunRecord
from hf_ext.recipe.fields import Recipe
from hf_ext.recipe.objectives import SFT
from hf_ext.runner.inputs import Inputs, in_even_batches, step_batches, steps_and_warmup
from hf_ext.runner.loop.step_end import RunLoop, RunTrainer
from hf_ext.runner.ownership import Claim, claim_folder
from hf_ext.runner.resume import Attempt, contents, plan_unless, refuse_other_engine
from hf_ext.runner.starting_point import knows_parts, refuse_unlike_stock
from hf_ext.runner.trackers import direct_trackers, start_trackers
from hf_ext.step.rows.plan import Plan
from hf_ext.system.console import is_rank_zero, say
from hf_ext.system.errors import UserError
from hf_ext.system.launcher import own_rank, rank_count
from hf_ext.system.ranks import failing_together, from_rank_zero, gather, however_long
from hf_ext.system.signals import Signals

SECONDS_TO_APPEAR = 90  # NFS can remember for a minute that a file was absent.
_LIBRARIES = ("hf_ext", "torch", "transformers", "peft", "accelerate", "datasets", "bitsandbytes", "deepspeed")


@contextmanager
def open_folder(recipe: Recipe, inputs: Inputs) -> Iterator[Claim]:
    """The ranks meet. Rank 0 chooses the folder and the checkpoint, and holds the lock."""
    run = recipe.run
    join_ranks(recipe.training)
    with ExitStack() as held:
        claim: Any = None
        with failing_together("The output folder"), however_long():  # It checksums the checkpoint to resume.
            if is_rank_zero():
                claim = claim_folder(Attempt(recipe, _first_record(recipe, inputs), inputs.data.train), held)
                if not claim.record.trained:
                    for repo in filter(None, (run.hub_model_id, run.hub_merged_model_id) if run.push_to_hub else ()):
                        check_hub(repo, run.hub_private_repo, run.hub_token)
                    start_trackers(recipe, claim, held)
        claim = from_rank_zero(claim)
        if recipe.training.get("save_strategy") != "no":
            with failing_together("The output folder"):
                _require_shared(claim)
        if len(set(gather(inputs.data.summary.stream_head or inputs.data.fingerprint))) > 1:
            raise UserError("The ranks have different data. Give each all of the rows, in the same order.")
        if claim.record.trained:
            advice = "" if run.overwrite_output_dir else " To train it again, pass --overwrite_output_dir."
            say(f"{claim.folder.path} is already trained.{advice}")
        yield claim


def build_trainer(
    recipe: Recipe, claim: Claim, inputs: Inputs, signals: Signals, callbacks: Iterable[Any] = ()
) -> RunLoop:
    """With its model loaded. `callbacks` are the user's own."""
    recipe = replace(recipe, model=at_commits(recipe.model, claim.record.commits))
    tokenizer, data = inputs.tokenizer, inputs.data
    scorer = recipe.score_function or load_scorer(recipe.run.scorer)
    settings = settle_settings(in_even_batches(recipe, rank_count()), data.train)
    batches = step_batches(recipe, data, tokenizer, settings)
    steps, warmup = steps_and_warmup(recipe, batches)
    settings |= {"warmup_steps": warmup, **_evaluation_settings(recipe, bool(data.eval), claim.checkpoint is not None)}
    if settings.get("fsdp") and recipe.objective is not SFT:  # TRL makes its reference from each rank's own weights.
        settings["fsdp_config"]["cpu_ram_efficient_loading"] = False
    args = training_arguments(recipe, claim.folder.path, settings)
    if claim.checkpoint:
        refuse_other_engine(claim.checkpoint, engine_name(args))
    tokens = {"stop_token_ids": data.stop_token_ids, "trained_special_ids": data.trained_special_ids}
    if recipe.run.merge:
        require_mergeable(recipe.model)
    knows = knows_parts(claim.checkpoint)
    claim = replace(claim, record=replace(claim.record, knows_parts=knows))

    def load() -> Any:
        model = load_model(recipe.model, tokenizer, args, **tokens, checkpoint=claim.checkpoint, knows_parts=knows)
        if claim.checkpoint:
            refuse_unlike_stock(claim.checkpoint, model, steps)
        return model

    trainer = _trainer_class(recipe)(
        recipe=recipe,
        claim=replace(claim, record=_on_this_machine(claim.record, args, batches.examples_per_step)),
        batches=batches,
        signals=signals,
        data=data,
        scorer=scorer,
        eval_dataset=data.eval or None,
        load=load,  # An objective may need a second copy, as its reference.
        args=args,
        processing_class=tokenizer,
        callbacks=[*_callbacks(recipe, claim.record), *callbacks],
        optimizer_cls_and_kwargs=optimizer_override(recipe, args),
    )
    direct_trackers(trainer, recipe, claim)
    return trainer


def training_arguments(recipe: Recipe, output_dir: str | Path, settings: dict[str, Any]) -> Any:
    """From what `settle_settings` made of the recipe. The runner draws a bar of its own."""
    settings = settings | recipe.objective.settings(recipe.settings)
    try:
        return _trainer_class(recipe).arguments(**{**settings, "output_dir": str(output_dir), "disable_tqdm": True})
    except ValueError as error:
        raise UserError(f"{recipe.name}: {error}") from error


def _trainer_class(recipe: Recipe) -> Any:
    if recipe.objective is SFT:
        return RunTrainer
    from hf_ext.runner.loop.objective_runs import RUNS  # TRL takes seconds to import.

    return RUNS[str(recipe.data.objective)]


def _evaluation_settings(recipe: Recipe, holds_out: bool, resumes: bool) -> dict[str, Any]:
    given, patient = recipe.training, recipe.run.early_stopping_patience
    settings = {"eval_on_start": holds_out and not resumes and given.get("eval_on_start", True)}
    if not holds_out and given.get("eval_strategy", "no") != "no":
        say("No rows are held out, so nothing is evaluated.")
        settings["eval_strategy"] = "no"
    if patient or given.get("save_strategy") == "best":
        settings["metric_for_best_model"] = given.get("metric_for_best_model", "eval_loss")
    if (patient or recipe.steered_by_score) and given.get("save_strategy") != "no":
        settings["load_best_model_at_end"] = given.get("load_best_model_at_end", True)
    if recipe.steered_by_score and given.get("lr_scheduler_type") in ("reduce_lr_on_plateau", "greedy"):
        settings["lr_scheduler_kwargs"] = {"mode": "max"} | given.get("lr_scheduler_kwargs", {})
    return settings


def _first_record(recipe: Recipe, inputs: Inputs) -> RunRecord:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return RunRecord(
        run_id=uuid.uuid4().hex[:12],
        name=recipe.name,
        data_fingerprint=inputs.data.fingerprint,
        local_weights=local_weights(recipe.model),
        contents=contents(recipe),
        lists_files=True,
        unexpanded=recipe.unexpanded,
        data=asdict(inputs.data.summary),
        versions=versions,
        hardware={"processes": rank_count()},
    ).with_commits(inputs.commits)


def _on_this_machine(record: RunRecord, args: Any, examples_per_step: int) -> RunRecord:
    """An earlier launch's plan stays in the record if it was made for a machine like this one."""
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    machine = {"devices": describe_devices(args), "engine": engine_name(args), "precision": precision}
    changed = [f"the {key}" for key in machine if record.hardware.get(key) != machine[key]]
    changed += ["hf_ext"] if set(record.plan or ()) - {field.name for field in fields(Plan)} else []
    plan = plan_unless(record.plan, changed)
    return replace(record, plan=plan, hardware=record.hardware | machine, examples_per_step=examples_per_step)


def _callbacks(recipe: Recipe, record: RunRecord) -> Iterator[TrainerCallback]:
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
            origin=origin_of_run(recipe.model, recipe.settings, record),
        )


def _require_shared(claim: Claim) -> None:
    """A checkpoint that is spread over the nodes' own disks would look whole, and could not be resumed."""
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while time.monotonic() < deadline:
        with suppress(UserError, OSError):
            if claim.folder.read_run().run_id == (claim.replaces or claim.record.run_id):
                return
        time.sleep(0.5)
    raise UserError(
        f"Rank {own_rank()} on {platform.node()} does not see rank 0's {claim.folder.path}, so its "
        "checkpoints could not be resumed. Put output_dir on a file system that all nodes share, "
        'or set save_strategy to "no".'
    )
