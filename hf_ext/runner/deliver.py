"""What follows final/: the card, the merge, the report and the push. A finished run does whichever it still owes."""

import json
import os

from hf_ext.export.card import write_card
from hf_ext.export.merge import merge
from hf_ext.export.push import push
from hf_ext.outputs import owned
from hf_ext.outputs.folder import OutputFolder
from hf_ext.recipe.fields import Recipe, RunArguments
from hf_ext.report.page import write_report
from hf_ext.report.samples import never_fatal
from hf_ext.runner.announce import say_result
from hf_ext.system.console import is_rank_zero, say
from hf_ext.system.heap import release_memory


def deliver(recipe: Recipe, folder: OutputFolder) -> None:
    """Rank 0 works alone, however long a merge or a push takes."""
    if not is_rank_zero():
        return
    run = recipe.run
    _follow_moved_base(recipe, folder)
    write_card(folder.path)
    try:
        if run.merge and not (folder.merged.exists() and folder.read_run().merged_with == run.merge_base):
            release_memory()
            merge(folder.path)
    finally:
        with never_fatal("report"):
            write_report([folder.path])
    addresses = _push_what_is_owed(run, folder) if run.push_to_hub else []
    folder.update_run(overwriting=False)
    say_result(recipe, folder, addresses)


def _follow_moved_base(recipe: Recipe, folder: OutputFolder) -> None:
    """PEFT finds an adapter's base by the path in its config."""
    config, base = owned.read_json(folder.final / "adapter_config.json"), recipe.model.model_name_or_path
    if config and os.path.isdir(base) and not os.path.isdir(config["base_model_name_or_path"]):
        moved = json.dumps(config | {"base_model_name_or_path": base}, indent=2)
        owned.rewrite(folder.final, "adapter_config.json", moved)


def _push_what_is_owed(run: RunArguments, folder: OutputFolder) -> list[str]:
    pushed = folder.read_run().pushed_to
    owed = {folder.final: run.hub_model_id, folder.merged: run.hub_merged_model_id}
    for model, repo in owed.items():
        if repo and pushed.get(repo) == model.name:
            say(f"{model} is already in {repo}. To upload it again, use hf-ext push.")
            owed[model] = None
    return push(folder.path, *owed.values(), token=run.hub_token) if any(owed.values()) else []
