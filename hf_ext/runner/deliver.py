"""What follows final/: the card, the merge, the report and the push. A finished run does whichever it still owes."""

import gc

import torch
import torch.distributed as dist

from hf_ext.console import is_rank_zero
from hf_ext.outputs.card import write_card
from hf_ext.outputs.hub import push
from hf_ext.outputs.merge import merge
from hf_ext.outputs.report import write_report
from hf_ext.outputs.report.samples import never_fatal
from hf_ext.recipe import Recipe
from hf_ext.runner.ownership import Claim
from hf_ext.runner.summary import say_result


def deliver(recipe: Recipe, claim: Claim) -> None:
    """Rank 0 works alone, however long a merge or a push takes, so the process group ends first."""
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    if not is_rank_zero():
        return
    run, folder, record = recipe.run, claim.folder, claim.record
    write_card(folder.path)
    try:
        if run.merge and not (folder.merged.exists() and record.merged_with == run.merge_base):
            gc.collect()  # The trainer and its callbacks refer to each other, and hold the model.
            torch.cuda.empty_cache()
            record.pushed_to = [repo for repo in record.pushed_to if repo != run.hub_merged_model_id]
            folder.write_run(record)
            merge(folder.path)
            record.merged_with = run.merge_base
            folder.write_run(record)
    finally:
        with never_fatal("report"):
            write_report([folder.path])
    addresses = []
    repos = [run.hub_model_id, run.hub_merged_model_id] if run.push_to_hub else []
    owed = [None if repo in record.pushed_to else repo for repo in repos]
    if any(owed):
        addresses = push(folder.path, *owed, token=run.hub_token)
        record.pushed_to += filter(None, owed)
        folder.write_run(record)
    say_result(recipe, folder, addresses)
