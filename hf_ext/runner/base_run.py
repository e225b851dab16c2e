"""Start from the model of an earlier run, named by its folder."""

import time
from dataclasses import replace
from pathlib import Path

from hf_ext.outputs.folder import OutputFolder, run_folder
from hf_ext.recipe.fields import Recipe
from hf_ext.system.console import is_rank_zero, say


def with_run_as_base(recipe: Recipe) -> Recipe:
    """A run's folder stands for its final/, or if that is an adapter, for a merged/ that may be yet to come."""
    run = OutputFolder(recipe.model.model_name_or_path)
    if not run.is_run() or run.is_checkpoint() or (run.path / "config.json").exists():
        return recipe
    run.require_final()
    base = str(run.merged if (run.final / "adapter_config.json").exists() else run.final)
    model = replace(recipe.model, model_name_or_path=base)
    return replace(recipe, model=model, settings=recipe.settings | {"model_name_or_path": base})


def unmerged_base(recipe: Recipe) -> OutputFolder | None:
    """The run whose merged/ is the recipe's model, if that has yet to be written."""
    base = Path(recipe.model.model_name_or_path)
    run = OutputFolder(base.parent)
    return run if base == run.merged and not base.exists() and run.is_run() else None


def merge_base(recipe: Recipe) -> None:
    """Every rank calls this, before they have met. A launcher ends the others if the first fails."""
    if (run := unmerged_base(recipe)) and is_rank_zero():
        from hf_ext.export.merge import lock_and_merge
        from hf_ext.system.ranks import alone

        say(f"Merging the adapter of {run.path}, to train on the result.")
        with alone():
            lock_and_merge(run, None)
    while unmerged_base(recipe):
        time.sleep(0.5)


def continued_run(recipe: Recipe) -> OutputFolder | None:
    """The run or checkpoint whose weights this one starts from."""
    start = Path(recipe.model.adapter_name_or_path or recipe.model.model_name_or_path)
    run = OutputFolder(run_folder(start))
    # A base may lie in the folder of a run that did not make it.
    made_it = run.is_run() and (run.path != start or run.is_checkpoint())
    return run if made_it and not recipe.model.from_scratch else None
