"""How a new run takes an earlier one's place in a folder, so that a failure at any point loses no model.

Until the new run has passed a step, the folder is the earlier run's. Its models stay until the new one is whole.
"""

from dataclasses import replace
from pathlib import Path

from hf_ext.outputs import owned
from hf_ext.outputs.checkpoints import list_checkpoints
from hf_ext.outputs.folder import OutputFolder, data_paths
from hf_ext.outputs.owned import GGUF
from hf_ext.recipe.fields import Recipe
from hf_ext.system.errors import UserError

_INPUTS = ("model_name_or_path", "tokenizer_name_or_path", "adapter_name_or_path", "chat_template")


def refuse_to_discard_inputs(folder: OutputFolder, recipe: Recipe) -> None:
    """The new run could be neither resumed nor merged without them."""
    doomed = [folder.final, folder.merged, *(checkpoint.path for checkpoint in list_checkpoints(folder.path))]
    inputs = [(key, recipe.settings[key]) for key in (*_INPUTS, "resume_from_checkpoint") if key in recipe.settings]
    for key, source in inputs + [("data", path) for path in data_paths(recipe.settings)]:
        whole = key == "resume_from_checkpoint" and is_inside(folder.path, source)
        if whole or any(is_inside(source, path) for path in doomed):
            raise UserError(f"overwrite_output_dir would delete {source}, the {key}. Choose another output_dir.")


def discard_all_but_models(folder: OutputFolder) -> None:
    earlier = folder.read_run()
    folder.write_run(replace(earlier, trained=False, extending=False, merged_with=None, overwriting=False))
    for model in (folder.final, folder.merged, folder.path / GGUF):
        owned.mark_replaced(model, earlier.run_id)
    for checkpoint in list_checkpoints(folder.path):
        checkpoint.discard()
        if checkpoint.run_id:  # It lies behind a link.
            owned.move_aside(checkpoint.path, checkpoint.path.name, earlier.run_id)
    discard_events(folder, earlier.run_id)
    owned.delete_files([folder.metrics, folder.trainer_state, folder.samples])
    if owned.may_write_signed(folder.report):
        owned.delete_files([folder.report])


def discard_events(folder: OutputFolder, run_id: str) -> None:
    events = folder.runs / run_id
    owned.delete(events, owned.files_in(events, ["events.out.tfevents.*"]))


def set_earlier_merge_aside(folder: OutputFolder) -> None:
    """Once a new final/ is whole, a model in merged/ or gguf/ is of an earlier one, whoever made it."""
    for model in (folder.merged, folder.path / GGUF):
        owned.settle(model)
        if owned.holds_model(model) or any(model.glob("*.gguf")):
            owned.move_aside(model, model.name, owned.read_listing(model).get("of_replaced_run"))


def is_inside(path: str | Path, folder: str | Path) -> bool:
    return Path(path).resolve().is_relative_to(Path(folder).resolve())
