"""Which folder a run gets, and keeping every other run out of it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from hf_ext.outputs.checkpoints import MANIFEST, checkpoints_at, list_checkpoints
from hf_ext.outputs.folder import OutputFolder, RunRecord, data_paths, keep_rows
from hf_ext.recipe.fields import Recipe
from hf_ext.runner.resume import (
    Attempt,
    named_checkpoint,
    newest_whole,
    other_settings,
    refusal,
    refuse_stray_weights,
    with_plan_of,
)
from hf_ext.runner.takeover import discard_all_but_models, discard_events, is_inside, refuse_to_discard_inputs
from hf_ext.system.console import say
from hf_ext.system.errors import UserError, is_disk_full

_WAYS_OUT = "choose another output_dir, or pass --overwrite_output_dir to discard it"


@dataclass(frozen=True)
class Claim:
    folder: OutputFolder
    record: RunRecord
    checkpoint: Path | None  # where training goes on from
    replaces: str | None = None  # the id of a run to overwrite or extend, whose folder this is until `take_over`

    def take_over(self, recipe: Recipe) -> None:
        """Make the folder this run's. Rank 0 calls this."""
        if not self.folder.is_run():  # Alone, recipe.json would be taken for the user's.
            self.folder.write_run(self.record)
        elif self.folder.read_run().run_id != self.record.run_id:
            discard_all_but_models(self.folder)
        keep_rows(self.folder.path, data_paths(recipe.settings))
        self.folder.write_recipe(recipe.settings)
        self.folder.write_run(self.record)

    def withdraw(self) -> None:
        """A launch that never took the folder over leaves nothing in it."""
        if self.folder.read_run().run_id == self.replaces:
            discard_events(self.folder, self.record.run_id)


def refuse_other_settings(recipe: Recipe) -> None:
    """The part of `claim_folder`'s refusal that need not wait for the data."""
    if "output_dir" in recipe.training and not recipe.run.overwrite_output_dir:
        (folder,) = _candidates(recipe)
        if _has_progress(folder) and (found := other_settings(folder.read_recipe(), recipe)):
            raise refusal(folder.path, found, _WAYS_OUT)


def runs_to_go_on_with(recipe: Recipe) -> Iterator[OutputFolder]:
    """Those that `claim_folder` may choose once the data is known."""
    named, own = recipe.run.resume_from_checkpoint, list(filter(_has_progress, _candidates(recipe)))
    for folder in own + [OutputFolder(origin.path) for origin in (checkpoints_at(named) if named else ())]:
        with suppress(UserError):  # It is not a run's, or is in a format that this version cannot read.
            record = folder.read_run()
            discarded = recipe.run.overwrite_output_dir and folder in own and not record.overwriting
            if not (discarded or other_settings(folder.read_recipe(), recipe)):
                yield folder


def claim_folder(attempt: Attempt, held: ExitStack) -> Claim:
    """Lock the run's folder until `held` closes."""
    recipe = attempt.recipe
    folder = _lock(_candidates(recipe)[0], held) if "output_dir" in recipe.training else _automatic(attempt, held)
    if strangers := _strangers(folder):
        raise UserError(
            f"{folder.path} holds {', '.join(strangers)}, which no run of this folder wrote. Choose another "
            "output_dir; resume_from_checkpoint can name a checkpoint here. Nothing was deleted."
        )
    if folder.is_run():
        folder.take_stock()
    goes_on = _goes_on(folder, attempt)
    record, checkpoint = _starting_point(folder, attempt, goes_on)
    extends = goes_on and folder.read_run().trained and record.extending
    replaces = folder.read_run().run_id if extends or (_has_progress(folder) and not goes_on) else None
    claim = Claim(folder, replace(record, overwriting=recipe.run.overwrite_output_dir), checkpoint, replaces)
    if not replaces:
        claim.take_over(recipe)
    elif not extends:
        refuse_to_discard_inputs(folder, recipe)
        held.callback(claim.withdraw)
    return claim


def _goes_on(folder: OutputFolder, attempt: Attempt) -> bool:
    """Whether the folder holds this same run. Another run is refused, unless it is to be overwritten."""
    if not _has_progress(folder):
        return False
    if not attempt.recipe.run.overwrite_output_dir:
        if found := _differences(folder, attempt):
            raise refusal(folder.path, found, _WAYS_OUT)
        return True
    # An interrupted command is given again, flag and all, and must not discard its own work.
    if goes_on := folder.read_run().overwriting and not _differences(folder, attempt):
        say(f"{folder.path} holds this command's own unfinished run, which goes on.")
    return goes_on


def _starting_point(folder: OutputFolder, attempt: Attempt, goes_on: bool) -> tuple[RunRecord, Path | None]:
    """The run's record, with what it keeps of earlier launches, and the checkpoint to go on from."""
    recipe, record, named = attempt.recipe, attempt.record, attempt.recipe.run.resume_from_checkpoint
    earlier, checkpoint = folder.read_run() if folder.is_run() else record, None
    if goes_on:
        finished = earlier.trained and folder.final.exists()
        if finished and attempt.added_steps(folder) <= 0:
            return earlier, None
        extending = finished or earlier.extending
        record = replace(record, run_id=earlier.run_id, extending=extending).with_commits(earlier.commits)
        # The run's own checkpoints are later than another folder's, so the same command can be given again.
        if not (named and is_inside(named, folder.path)):
            checkpoint = newest_whole([c for c in list_checkpoints(folder.path) if c.run_id == record.run_id])
    checkpoint = checkpoint or (named_checkpoint(attempt, named) if named else None)
    if record.extending and not (checkpoint and checkpoint.engine):
        raise UserError(
            f"{folder.path} has no checkpoint with the optimizer's state, so it cannot be extended. Start a new run "
            f"from {folder.final}, with adapter_name_or_path or model_name_or_path."
        )
    planned = None
    if checkpoint:
        refuse_stray_weights(checkpoint)
        if (origin := OutputFolder(checkpoint.path)).is_run():
            record, planned = record.with_commits(origin.read_run().commits), origin
    elif goes_on:
        say(f"{folder.path} has no whole checkpoint, so training starts from the beginning.")
    ran_out_of_memory = (earlier.plan or {}).get("after_failure") and not earlier.trained
    if ran_out_of_memory and (goes_on or not attempt.differences(folder)):
        planned = folder
    return with_plan_of(planned, record, recipe) if planned else record, checkpoint.path if checkpoint else None


def _candidates(recipe: Recipe) -> list[OutputFolder]:
    """`output_dir`, or else outputs/NAME, NAME-2 and so on, up to the last that exists."""
    if "output_dir" in recipe.training:
        return [OutputFolder(recipe.training["output_dir"])]
    suffixes = {path.name.removeprefix(f"{recipe.name}-") for path in Path("outputs").glob("*-*")}
    last = max((int(suffix) for suffix in suffixes if suffix.isdecimal() and len(suffix) < 6), default=1)
    return [_number(recipe, number) for number in range(1, last + 1)]


def _number(recipe: Recipe, number: int) -> OutputFolder:
    return OutputFolder(Path("outputs", recipe.name if number == 1 else f"{recipe.name}-{number}"))


def _automatic(attempt: Attempt, held: ExitStack) -> OutputFolder:
    recipe, passed_over, shorter = attempt.recipe, [], []
    for folder in _candidates(recipe):
        try:
            found = _differences(folder, attempt) or [f"{name} is not its own" for name in _strangers(folder)]
        except UserError:  # It is not a run's, or is in a format that this version cannot read.
            continue
        if not found and not attempt.added_steps(folder):
            return _lock(folder, held)
        if not found:
            shorter.append(folder)
        elif _has_progress(folder):
            passed_over.append((len(found), f"{folder.path} holds a different run ({'; '.join(found)})"))
    if shorter:
        return _lock(min(shorter, key=attempt.added_steps), held)
    folders = (_number(recipe, number) for number in count(1))
    free = next(folder for folder in folders if _is_free(folder) and _try_lock(folder, held))
    if passed_over:
        say(f"{min(passed_over)[1]}, so this one goes to {free.path}.")
    return free


def _lock(folder: OutputFolder, held: ExitStack) -> OutputFolder:
    if not _try_lock(folder, held):
        raise UserError(f"Another run is using {folder.path}. Wait for it, or choose another output_dir.")
    return folder


def _try_lock(folder: OutputFolder, held: ExitStack) -> bool:
    try:
        return folder.try_lock(held)
    except OSError as error:
        if is_disk_full(error):
            raise
        raise UserError(f"Cannot write to {folder.path}: {error.strerror}. Choose another output_dir.") from None


def _differences(folder: OutputFolder, attempt: Attempt) -> list[str]:
    found, start = attempt.differences(folder), attempt.recipe.run.resume_from_checkpoint
    saved = folder.read_recipe().get("resume_from_checkpoint", "")
    moved = not os.path.exists(saved) and Path(saved).name == Path(start or "").name
    if start and not (is_inside(start, folder.path) or start == saved or moved):
        found.append(f"it did not start from {start}")
    return found


def _has_progress(folder: OutputFolder) -> bool:
    """A launch that failed before its first step leaves nothing worth protecting."""
    traces = [folder.trainer_state, folder.final, folder.merged]
    traces += [checkpoint.path / MANIFEST for checkpoint in list_checkpoints(folder.path)]
    return folder.is_run() and any(trace.exists() for trace in traces)


def _is_free(folder: OutputFolder) -> bool:
    if folder.is_run():
        return not _has_progress(folder)
    return not folder.path.is_file() and all(path.name.startswith(".") for path in folder.path.glob("*"))


def _strangers(folder: OutputFolder) -> list[str]:
    """What a run would replace or rotate here, and did not write."""
    checkpoints = list_checkpoints(folder.path)
    if not folder.is_run():
        taken = [folder.metrics, folder.trainer_state, folder.samples, folder.report, folder.final, folder.merged]
        taken = [folder.run, folder.recipe, *taken, *(c.path for c in checkpoints)]
        return [path.name for path in taken if os.path.lexists(path)]
    run_id = folder.read_run().run_id
    return [c.path.name for c in checkpoints if c.run_id != run_id and (c.run_id or c.damage() is None)]
