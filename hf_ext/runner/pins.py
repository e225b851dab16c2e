"""Prepare the data with the tokenizer of the Hub commit that the run began on."""

from dataclasses import asdict, replace
from typing import Any

from hf_ext.data import PreparedData
from hf_ext.model.identity import at_commits, newest_commits
from hf_ext.model.pretrained import load_config
from hf_ext.recipe import Recipe
from hf_ext.runner.inputs import prepare
from hf_ext.runner.ownership import runs_of_same_settings
from hf_ext.system.errors import UserError


def prepare_pinned(recipe: Recipe) -> tuple[dict[str, str], Any, PreparedData]:
    """The commits of an earlier run if they give that run's data, or else the newest; and `prepare` at those."""

    def prepare_at(commits: dict[str, str]) -> tuple[Any, PreparedData]:
        return prepare(replace(recipe, model=at_commits(recipe.model, commits)))

    earlier = [run for run in runs_of_same_settings(recipe) if run.commits]
    for commits in {str(run.commits): run.commits for run in earlier}.values():
        try:
            load_config(at_commits(recipe.model, commits))
        except UserError as error:
            raise UserError(
                f"An earlier run with these settings began on commit {' and '.join(commits.values())}, which cannot be "
                f"had now. To start anew on the newest, choose another output_dir. {error}"
            ) from error
        tokenizer, data = prepare_at(commits)
        summary = asdict(data.summary)
        if any(run.commits == commits and run.has_data(data.fingerprint, summary) for run in earlier):
            return commits, tokenizer, data
    commits = newest_commits(recipe.model)
    return commits, *prepare_at(commits)
