"""TensorBoard, Weights & Biases and the like: one curve for all launches of a run."""

import os
import sys
from contextlib import ExitStack
from typing import Any

from transformers.integrations import TensorBoardCallback

from hf_ext.errors import UserError
from hf_ext.recipe import Recipe
from hf_ext.runner.ownership import Claim


def start_trackers(recipe: Recipe, claim: Claim, held: ExitStack) -> None:
    """Rank 0 calls this before the model is loaded. They end when `held` closes."""
    if "wandb" in recipe.training["report_to"]:
        held.callback(_start_wandb(recipe, claim).finish)


def direct_trackers(trainer: Any, recipe: Recipe, claim: Claim) -> None:
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, TensorBoardCallback) and callback.logging_dir is None:
            # One folder for all launches, so that a resumed run is one curve.
            callback.logging_dir = str(claim.folder.runs / claim.record.run_id)


def _start_wandb(recipe: Recipe, claim: Claim) -> Any:
    """Upstream's callback logs to the run that is open. Under our id, a resumed run is one run there too."""
    import wandb

    if token := recipe.run.hub_token:  # W&B uploads the command line.
        sys.argv[:] = [word.replace(token, "<token>") for word in sys.argv]
    try:
        return wandb.init(
            project=recipe.run.wandb_project or os.environ.get("WANDB_PROJECT", "hf_ext"),
            entity=recipe.run.wandb_entity,
            name=recipe.training.get("run_name", claim.folder.path.name),
            id=claim.record.run_id,
            resume="allow",
            dir=os.environ.get("WANDB_DIR", claim.folder.path),
        )
    except wandb.Error as error:
        raise UserError(f"report_to wandb: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
