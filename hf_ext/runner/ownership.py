"""Which folder a run gets, and keeping every other run out of it."""

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from hf_ext.outputs.checkpoints import MANIFEST, Checkpoint, list_checkpoints
from hf_ext.outputs.folder import OutputFolder, RunRecord
from hf_ext.recipe import Recipe
from hf_ext.runner.resume import (
    changed_settings,
    differences,
    named_checkpoint,
    newest_whole,
    refusal,
    refuse_stray_weights,
)
from hf_ext.runner.takeover import discard_all_but_models, discard_events, is_inside, refuse_to_discard_inputs
from hf_ext.system.console import is_rank_zero, say
from hf_ext.system.errors import UserError, is_disk_full

_WAYS_OUT = "choose another output_dir, or pass --overwrite_output_dir to discard it"


@dataclass
class Claim:
    folder: OutputFolder
    record: RunRecord
    checkpoint: Path | None  # where training goes on from
    earlier_run: str | None = None  # the id of a run that is to be overwritten, while the folder is still that run's

    def take_over(self, recipe: Recipe) -> None:
        """Make the folder this run's."""
        if is_rank_zero():
            if self.earlier_run:
                discard_all_but_models(self.folder)
            if not self.folder.run.exists():  # Alone, recipe.json would be taken for the user's.
                self.folder.write_run(self.record)
            self.folder.write_recipe(recipe.settings)
            self.folder.write_run(self.record)
        self.earlier_run = None

    def withdraw(self) -> None:
        """A launch that never took the folder over leaves nothing in it."""
        if self.earlier_run:
            discard_events(self.folder, self.record.run_id)


def refuse_other_settings(recipe: Recipe) -> None:
    """The part of `claim_folder`'s refusal that need not wait for the data."""
    folder = OutputFolder(recipe.training.get("output_dir", ""))
    if "output_dir" not in recipe.training or recipe.run.overwrite_output_dir or not _has_progress(folder):
        return
    if found := changed_settings(folder.read_recipe(), recipe):
        raise refusal(folder.path, found, _WAYS_OUT)


def runs_of_same_settings(recipe: Recipe) -> list[RunRecord]:
    """Those that this launch may turn out to go on with, once its data is known."""
    folders = [OutputFolder(recipe.training["output_dir"])] if "output_dir" in recipe.training else _numbered(recipe)
    named = Path(recipe.run.resume_from_checkpoint or "")
    origins = list_checkpoints(named) or [Checkpoint(named)] if recipe.run.resume_from_checkpoint else []
    records = []
    for folder in [*filter(_has_progress, folders), *(OutputFolder(origin.path) for origin in origins)]:
        with suppress(UserError):  # It is not a run's, or is in a format that this version cannot read.
            record = folder.read_run()
            discarded = recipe.run.overwrite_output_dir and folder in folders and not record.overwriting
            if not (discarded or changed_settings(folder.read_recipe(), recipe)):
                records.append(record)
    return records


def claim_folder(recipe: Recipe, record: RunRecord, held: ExitStack) -> Claim:
    """Lock the run's folder until `held` closes. `record` describes this launch, as if it were the first."""
    if "output_dir" in recipe.training:
        folder = OutputFolder(recipe.training["output_dir"])
        _lock(folder, held)
    else:
        folder = _automatic_folder(recipe, record, held)
    if strangers := _strangers(folder):
        raise UserError(
            f"{folder.path} holds {', '.join(strangers)}, which no run of this folder wrote. Choose another "
            "output_dir; resume_from_checkpoint can name a checkpoint here. Nothing was deleted."
        )
    if folder.run.exists():
        folder.take_stock()
    overwrites, goes_on = recipe.run.overwrite_output_dir, _has_progress(folder)
    if goes_on and overwrites:
        # An interrupted command is given again, flag and all, and must not discard its own work.
        if goes_on := folder.read_run().overwriting and not _differences(folder, recipe, record):
            say(f"{folder.path} holds this command's own unfinished run, which goes on.")
    elif goes_on and (found := _differences(folder, recipe, record)):
        raise refusal(folder.path, found, _WAYS_OUT)

    checkpoint = None
    if goes_on:
        earlier = folder.read_run()
        record = replace(record, run_id=earlier.run_id).at_commits(earlier.commits)
        record = earlier if earlier.trained and folder.final.exists() else record
    if not record.trained:
        named = recipe.run.resume_from_checkpoint
        # The run's own checkpoints are later than another folder's, so the same command can be given again.
        if goes_on and not (named and is_inside(named, folder.path)):
            checkpoint = newest_whole([c for c in list_checkpoints(folder.path) if c.run_id == record.run_id])
        if named and checkpoint is None:
            checkpoint = named_checkpoint(recipe, record)
            if (origin := OutputFolder(checkpoint.path)).run.exists():
                record = record.at_commits(origin.read_run().commits)
        if checkpoint:
            refuse_stray_weights(checkpoint)
        elif goes_on:
            say(f"{folder.path} has no whole checkpoint, so training starts from the beginning.")
    claim = Claim(folder, replace(record, overwriting=overwrites), checkpoint.path if checkpoint else None)
    if folder.run.exists() and not goes_on:
        claim.earlier_run = folder.read_run().run_id
    if claim.earlier_run and _has_progress(folder):
        refuse_to_discard_inputs(folder, recipe)
        held.callback(claim.withdraw)
    else:
        claim.take_over(recipe)
    return claim


def _numbered(recipe: Recipe) -> list[OutputFolder]:
    """outputs/NAME, NAME-2 and so on, up to the last that exists."""
    suffixes = {path.name.removeprefix(f"{recipe.name}-") for path in Path("outputs").glob("*-*")}
    last = max((int(suffix) for suffix in suffixes if suffix.isdecimal() and len(suffix) < 6), default=1)
    return [_number(recipe, number) for number in range(1, last + 1)]


def _number(recipe: Recipe, number: int) -> OutputFolder:
    return OutputFolder(Path("outputs", recipe.name if number == 1 else f"{recipe.name}-{number}"))


def _automatic_folder(recipe: Recipe, record: RunRecord, held: ExitStack) -> OutputFolder:
    passed_over = []
    for folder in _numbered(recipe):
        try:
            found = _differences(folder, recipe, record) or [f"{name} is not its own" for name in _strangers(folder)]
        except UserError:  # It is not a run's, or is in a format that this version cannot read.
            continue
        if not found:
            _lock(folder, held)
            return folder
        if _has_progress(folder):
            passed_over.append((len(found), f"{folder.path} holds a different run ({'; '.join(found)})"))
    folders = (_number(recipe, number) for number in count(1))
    free = next(folder for folder in folders if _is_free(folder) and _try_lock(folder, held))
    if passed_over:
        say(f"{min(passed_over)[1]}, so this one goes to {free.path}.")
    return free


def _lock(folder: OutputFolder, held: ExitStack) -> None:
    if not _try_lock(folder, held):
        raise UserError(f"Another run is using {folder.path}. Wait for it, or choose another output_dir.")


def _try_lock(folder: OutputFolder, held: ExitStack) -> bool:
    try:
        return folder.try_lock(held)
    except OSError as error:
        if is_disk_full(error):
            raise
        raise UserError(f"Cannot write to {folder.path}: {error.strerror}. Choose another output_dir.") from None


def _differences(folder: OutputFolder, recipe: Recipe, record: RunRecord) -> list[str]:
    found, start = differences(folder, recipe, record), recipe.run.resume_from_checkpoint
    saved = folder.read_recipe().get("resume_from_checkpoint", "")
    moved = not os.path.exists(saved) and Path(saved).name == Path(start or "").name
    if start and not (is_inside(start, folder.path) or start == saved or moved):
        found.append(f"it did not start from {start}")
    return found


def _has_progress(folder: OutputFolder) -> bool:
    """A launch that failed before its first step leaves nothing worth protecting."""
    traces = [folder.trainer_state, folder.final, folder.merged]
    traces += [checkpoint.path / MANIFEST for checkpoint in list_checkpoints(folder.path)]
    return folder.run.exists() and any(trace.exists() for trace in traces)


def _is_free(folder: OutputFolder) -> bool:
    if folder.run.exists():
        return not _has_progress(folder)
    return not folder.path.is_file() and all(path.name.startswith(".") for path in folder.path.glob("*"))


def _strangers(folder: OutputFolder) -> list[str]:
    """What a run would replace or rotate here, and did not write."""
    checkpoints = list_checkpoints(folder.path)
    if not folder.run.exists():
        taken = [folder.metrics, folder.trainer_state, folder.samples, folder.report, folder.final, folder.merged]
        return [path.name for path in (folder.recipe, *taken, *(c.path for c in checkpoints)) if os.path.lexists(path)]
    run_id = folder.read_run().run_id
    return [c.path.name for c in checkpoints if c.run_id != run_id and (c.run_id or c.damage() is None)]
