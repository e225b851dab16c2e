"""The plan that a launch takes over from an earlier one."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from hf_ext.console import say
from hf_ext.outputs.folder import OutputFolder, RunRecord
from hf_ext.recipe import Recipe
from hf_ext.runner.resume import PLAN_KEYS
from hf_ext.step.plan import Plan


def saved_plan(checkpoint: Path, recipe: Recipe, record: RunRecord) -> dict[str, Any] | None:
    """The plan that the checkpoint was trained with, unless it no longer applies."""
    earlier = OutputFolder(checkpoint)
    if not earlier.run.exists():
        return None
    settings, saved = earlier.read_recipe(), earlier.read_run()
    changed = sorted(key for key in PLAN_KEYS if settings.get(key) != recipe.settings.get(key))
    changed += [f"the {key}" for key in ("devices", "precision") if saved.hardware.get(key) != record.hardware[key]]
    changed += ["hf_ext"] if set(saved.plan or ()) - {field.name for field in fields(Plan)} else []
    if changed and saved.plan:
        say(f"Planning the step again, because {' and '.join(changed)} changed.")
    return None if changed else saved.plan
