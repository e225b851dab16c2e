"""Prepare the data with the tokenizer of the Hub commit that the run began on."""

from dataclasses import asdict, replace
from typing import Any

from hf_ext.data import PreparedData
from hf_ext.model.identity import at_commit, base_commit
from hf_ext.recipe import Recipe
from hf_ext.runner.ownership import runs_of_same_settings
from hf_ext.runner.prepare import prepare
from hf_ext.runner.resume import has_same_data


def prepare_pinned(recipe: Recipe) -> tuple[Recipe, Any, PreparedData]:
    """The recipe at an earlier run's commit if that gives that run's data, or else at the newest."""
    earlier = runs_of_same_settings(recipe)
    for commit in dict.fromkeys(run.base_commit for run in earlier if run.base_commit):
        pinned = replace(recipe, model=at_commit(recipe.model, commit))
        tokenizer, data = prepare(pinned)
        if any(
            has_same_data(run, data.fingerprint, asdict(data.summary)) for run in earlier if run.base_commit == commit
        ):
            return pinned, tokenizer, data
    pinned = replace(recipe, model=at_commit(recipe.model, base_commit(recipe.model)))
    return pinned, *prepare(pinned)
