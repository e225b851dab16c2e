"""The plan that a launch takes over from an earlier one."""

from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from hf_ext.outputs.folder import OutputFolder, RunRecord
from hf_ext.recipe import Recipe
from hf_ext.runner.ownership import Claim
from hf_ext.runner.resume import PLAN_KEYS, changed_settings
from hf_ext.step.planner import Planner
from hf_ext.step.rows.plan import Plan
from hf_ext.system.console import say
from hf_ext.system.errors import UserError
from hf_ext.system.ranks import is_first

Launch = tuple[dict[str, Any], RunRecord]  # its recipe.json and run.json


def smaller_plans(recipe: Recipe) -> dict[Path, Launch]:
    """By folder, the unfinished runs of this recipe that have run out of memory."""
    named, found = recipe.training.get("output_dir"), dict[Path, Launch]()
    for path in [Path(named)] if named else Path("outputs").glob("*"):
        with suppress(UserError, OSError):  # It is not a run's, or is in a format that this version cannot read.
            record = OutputFolder(path).read_run()
            if (record.plan or {}).get("after_failure") and not record.trained:
                settings = OutputFolder(path).read_recipe()
                found |= {} if changed_settings(settings, recipe) else {path: (settings, record)}
    return found


def saved_plan(smaller: Launch | None, recipe: Recipe, claim: Claim) -> dict[str, Any] | None:
    """The plan that was left in `smaller`, or else the checkpoint's, unless it no longer applies."""
    record = claim.record
    if smaller and _work(smaller[1]) == _work(record):
        settings, saved = smaller
    elif claim.checkpoint and (origin := OutputFolder(claim.checkpoint)).run.exists():
        settings, saved = origin.read_recipe(), origin.read_run()
    else:
        return None
    changed = sorted(key for key in PLAN_KEYS if settings.get(key) != recipe.settings.get(key))
    changed += [f"the {key}" for key in ("devices", "precision") if saved.hardware.get(key) != record.hardware[key]]
    changed += ["hf_ext"] if set(saved.plan or ()) - {field.name for field in fields(Plan)} else []
    if changed and saved.plan:
        say(f"Planning the step again, because {' and '.join(changed)} changed.")
    return None if changed else saved.plan


def _work(record: RunRecord) -> tuple[Any, ...]:
    """What `changed_settings` leaves to be compared by content."""
    return record.data_fingerprint, record.local_weights, record.hardware.get("engine")


def leave_smaller_plan(planner: Planner, longest: int, claim: Claim) -> str:
    """On a rank that is out of memory and cannot count on the others: write the next launch's plan. Returns advice."""
    plan, folder = replace(planner.smaller(longest, 1 / 2), after_failure=True), claim.folder
    if claim.earlier_run or not folder.run.exists():
        why = "still holds the run that is to be overwritten" if claim.earlier_run else "is not on this node"
        return f"No smaller plan could be kept, because {folder.path} {why}. Choose another output_dir."
    if is_first("smaller_plan"):
        folder.update_run(plan=asdict(plan))
    return f"Run the same command again: it will use {plan.describe()}."
