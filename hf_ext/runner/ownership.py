"""Which folder a run gets, and keeping every other run out of it."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from hf_ext.console import say
from hf_ext.errors import UserError
from hf_ext.outputs import owned
from hf_ext.outputs.checkpoints import MANIFEST, list_checkpoints
from hf_ext.outputs.folder import OutputFolder, RunRecord
from hf_ext.recipe import Recipe
from hf_ext.runner.resume import changed_settings, differences, named_checkpoint, newest_whole, refusal

_WAYS_OUT = "choose another output_dir, or pass --overwrite_output_dir to discard it"


@dataclass(frozen=True)
class Claim:
    folder: OutputFolder
    record: RunRecord
    checkpoint: Path | None  # where training goes on from


def refuse_other_settings(recipe: Recipe) -> None:
    """The part of `claim_folder`'s refusal that need not wait for the data."""
    folder = OutputFolder(recipe.training.get("output_dir", ""))
    if "output_dir" not in recipe.training or recipe.run.overwrite_output_dir or not _has_progress(folder):
        return
    if found := changed_settings(folder.read_recipe(), recipe):
        raise refusal(folder.path, found, _WAYS_OUT)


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
            say(f"{folder.path} holds this command's own unfinished run, which goes on. To start afresh, delete it.")
    elif goes_on and (found := _differences(folder, recipe, record)):
        raise refusal(folder.path, found, _WAYS_OUT)

    checkpoint = None
    if goes_on:
        earlier = folder.read_run()
        record = replace(record, run_id=earlier.run_id, base_commit=earlier.base_commit)
        record = earlier if earlier.trained and folder.final.exists() else record
    if not record.trained:
        named = recipe.run.resume_from_checkpoint
        # The run's own checkpoints are later than another folder's, so the same command can be given again.
        if goes_on and not (named and _is_inside(named, folder.path)):
            checkpoint = newest_whole([c for c in list_checkpoints(folder.path) if c.run_id == record.run_id])
        if named and checkpoint is None:
            checkpoint = named_checkpoint(recipe, record)
            if (origin := OutputFolder(checkpoint.path)).run.exists():
                record = replace(record, base_commit=origin.read_run().base_commit)
        if goes_on and checkpoint is None:
            say(f"{folder.path} has no whole checkpoint, so training starts from the beginning.")
    if folder.run.exists() and not goes_on:
        _discard(folder, recipe)
    record = replace(record, overwriting=overwrites)
    folder.write_run(record)
    folder.write_recipe(recipe.settings)
    return Claim(folder, record, checkpoint.path if checkpoint else None)


def _automatic_folder(recipe: Recipe, record: RunRecord, held: ExitStack) -> OutputFolder:
    base = Path("outputs", recipe.name)
    suffixes = {path.name.removeprefix(f"{base.name}-") for path in base.parent.glob("*-*")}
    last = max((int(suffix) for suffix in suffixes if suffix.isdecimal() and len(suffix) < 6), default=1)

    def numbered(number: int) -> OutputFolder:
        return OutputFolder(base if number == 1 else f"{base}-{number}")

    for folder in map(numbered, range(1, last + 1)):
        try:
            same = not _differences(folder, recipe, record)
        except UserError:  # It is not a run's, or is in a format that this version cannot read.
            continue
        if same and not _strangers(folder):
            _lock(folder, held)
            return folder
    return next(folder for folder in map(numbered, count(1)) if _is_free(folder) and _try_lock(folder, held))


def _lock(folder: OutputFolder, held: ExitStack) -> None:
    if not _try_lock(folder, held):
        raise UserError(f"Another run is using {folder.path}. Wait for it, or choose another output_dir.")


def _try_lock(folder: OutputFolder, held: ExitStack) -> bool:
    try:
        return folder.try_lock(held)
    except OSError as error:
        raise UserError(f"Cannot write to {folder.path}: {error.strerror}. Choose another output_dir.") from None


def _differences(folder: OutputFolder, recipe: Recipe, record: RunRecord) -> list[str]:
    found, start = differences(folder, recipe, record), recipe.run.resume_from_checkpoint
    if start and not _is_inside(start, folder.path) and start != folder.read_recipe().get("resume_from_checkpoint"):
        found.append(f"it did not start from {start}")
    return found


def _has_progress(folder: OutputFolder) -> bool:
    """A launch that failed before its first step leaves nothing worth protecting."""
    traces = [folder.trainer_state, folder.final, *(c.path / MANIFEST for c in list_checkpoints(folder.path))]
    return folder.run.exists() and any(trace.exists() for trace in traces)


def _is_free(folder: OutputFolder) -> bool:
    if folder.run.exists():
        return not _has_progress(folder)
    return not folder.path.is_file() and all(path.name.startswith(".") for path in folder.path.glob("*"))


def _strangers(folder: OutputFolder) -> list[str]:
    """What a run would replace or rotate here, and did not write."""
    checkpoints = list_checkpoints(folder.path)
    if not folder.run.exists():
        taken = [folder.recipe, *_records(folder), folder.final, folder.merged, *(c.path for c in checkpoints)]
        return [path.name for path in taken if path.exists()]
    run_id = folder.read_run().run_id
    return [c.path.name for c in checkpoints if c.run_id != run_id and (c.run_id or c.damage() is None)]


def _discard(folder: OutputFolder, recipe: Recipe) -> None:
    earlier = folder.read_run()
    checkpoints = list_checkpoints(folder.path)
    doomed = [folder.final, folder.merged, *(checkpoint.path for checkpoint in checkpoints)]
    for key in ("model_name_or_path", "tokenizer_name_or_path", "adapter_name_or_path", "resume_from_checkpoint"):
        source = recipe.settings.get(key)
        if source and any(_is_inside(source, path) or _is_inside(path, source) for path in doomed):
            raise UserError(f"overwrite_output_dir would delete {source}, the {key}. Choose another output_dir.")
    folder.write_run(replace(earlier, trained=False, overwriting=False))
    for checkpoint in checkpoints:
        checkpoint.discard()
    for model in (folder.final, folder.merged):
        owned.remove_folder(model)
        if model.exists():  # The next export replaces the whole folder.
            kept = model.rename(f"{model}-kept-{earlier.run_id}")
            say(f"{model} held files that the run did not write. They are now in {kept}.")
    events = folder.runs / earlier.run_id
    owned.delete(events, owned.files_in(events, ["events.out.tfevents.*"]))
    for path in _records(folder):
        path.unlink(missing_ok=True)


def _records(folder: OutputFolder) -> list[Path]:
    return [folder.metrics, folder.trainer_state, folder.samples, folder.report]


def _is_inside(path: str | Path, folder: str | Path) -> bool:
    return Path(path).resolve().is_relative_to(Path(folder).resolve())
