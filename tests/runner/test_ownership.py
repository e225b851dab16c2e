import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from hf_ext.outputs.checkpoints import Checkpoint
from hf_ext.outputs.folder import RunRecord
from hf_ext.recipe.load import load_recipe
from hf_ext.runner.ownership import claim_folder
from hf_ext.runner.resume import Attempt
from hf_ext.system.errors import UserError
from tests.runner.faults import OwnDisk, Signal
from tests.runner.forked import assert_same_weights, checkpoints, flags, read, run, snapshot


@pytest.fixture
def claim(base, tmp_path, monkeypatch):
    """Claims a folder as a launch would, and unless it is `held`, leaves a step's trace there and lets go."""
    monkeypatch.chdir(tmp_path)

    def launch(held=None, fingerprint="data", processes=1, **settings):
        recipe = load_recipe(flags(base | settings))
        record = RunRecord(run_id="new", name="run", data_fingerprint=fingerprint, hardware={"processes": processes})
        with ExitStack() as own:
            folder = claim_folder(Attempt(recipe, record), held or own).folder
        if held is None:
            folder.trainer_state.write_text("{}")
        return folder.path.as_posix()

    return launch


def test_automatic_folder_is_the_one_with_the_same_settings_and_data_or_else_the_first_free(claim):
    assert claim() == "outputs/run"
    assert claim(seed=1) == "outputs/run-2"
    assert claim(fingerprint="other") == "outputs/run-3"
    assert claim(seed=1, logging_steps=7) == "outputs/run-2"
    shutil.rmtree("outputs/run")
    assert claim(fingerprint="other") == "outputs/run-3"
    assert claim(seed=2) == "outputs/run"


def test_automatic_folder_is_never_one_that_holds_other_files_or_is_in_use(claim):
    Path("outputs/run").mkdir(parents=True)
    Path("outputs/run/notes.txt").write_text("mine")
    with ExitStack() as held:
        assert claim(held) == "outputs/run-2"
        assert claim(seed=1) == "outputs/run-3"


@pytest.mark.parametrize("output_dir", ["out", None])
def test_two_runs_cannot_share_a_folder(claim, output_dir):
    with ExitStack() as held:
        first = claim(held, output_dir=output_dir)
        with pytest.raises(UserError, match=f"Another run is using {first}"):
            claim(output_dir=output_dir)
    assert claim(output_dir=output_dir) == first


def test_launch_that_never_took_a_step_does_not_bind_its_folder(claim):
    with ExitStack() as held:
        claim(held, output_dir="out")
    claim(output_dir="out", seed=1)
    assert read("out/recipe.json")["seed"] == 1


def test_number_of_processes_may_change_only_if_the_steps_stay_the_same(claim):
    claim(output_dir="fixed")
    assert claim(output_dir="fixed", processes=2) == "fixed"
    claim(output_dir="scaled", examples_per_step=None)
    with pytest.raises(UserError, match="number of processes was 1"):
        claim(output_dir="scaled", examples_per_step=None, processes=2)


@pytest.mark.parametrize("name", ["final/model.safetensors", "recipe.json", "checkpoint-5/trainer_state.json"])
def test_files_that_no_run_wrote_are_not_replaced_even_with_overwrite(claim, name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("{}")
    with pytest.raises(UserError, match=name.split("/")[0]):
        claim(output_dir="out", overwrite_output_dir=True)
    assert snapshot("out") == {name: b"{}"}


def test_newer_format_is_refused(claim):
    claim(output_dir="out")
    Path("out/run.json").write_text(json.dumps(read("out/run.json") | {"format_version": 3}))
    with pytest.raises(UserError, match="format_version is 3"):
        claim(output_dir="out")


def test_overwrite_does_not_delete_the_runs_own_input(claim, finished):
    with pytest.raises(UserError, match="would delete .*adapter_name_or_path"):
        claim(
            output_dir=finished, overwrite_output_dir=True, adapter_name_or_path=finished / "final", lora_dropout=None
        )
    assert (finished / "final/adapter_model.safetensors").exists()


def test_ranks_that_share_no_folder_are_refused_before_training(base, tmp_path):
    (tmp_path / "node").mkdir()
    result = run(base | {"output_dir": "out"}, OwnDisk(rank=1, folder=tmp_path / "node"), ranks=2, cwd=tmp_path)
    assert result.statuses[0] == 2
    assert "does not see rank 0's out" in result.output


def test_foreign_checkpoint_is_an_error_and_nothing_is_deleted(base, stopped):
    Checkpoint(shutil.copytree(stopped / "checkpoint-9", stopped / "checkpoint-700")).seal("another run")
    before = snapshot(stopped)
    result = run(base | {"output_dir": stopped})
    assert result.status == 2
    assert "checkpoint-700" in result.output
    assert snapshot(stopped) == before


def test_interrupted_command_with_overwrite_goes_on_with_its_own_run_and_discards_any_other(base, straight, stopped):
    settings, ids = base | {"output_dir": stopped, "overwrite_output_dir": True}, [read(stopped / "run.json")["run_id"]]
    for changes, step in (({}, 1), ({"seed": 1}, 1), ({}, 5)):
        assert run(settings | changes, Signal(step=step)).status == 143
        ids.append(read(stopped / "run.json")["run_id"])
    assert len(set(ids)) == 4
    assert f"resuming from {stopped}/checkpoint-5" in run(settings).ok().output
    assert_same_weights(stopped / "final", straight / "final")
    assert run(settings, Signal(step=1)).status == 143
    assert checkpoints(stopped) == [1]


def test_overwrite_and_rotation_delete_only_what_the_run_wrote(base, straight, finished):
    earlier = read(finished / "run.json")["run_id"]
    mine = ["notes.txt", "checkpoint-9/notes.txt", "checkpoint-12/notes.txt", "runs/notes.txt", "final/model.gguf"]
    for name in mine:
        (finished / name).write_text(name)
    settings = base | {"output_dir": finished, "overwrite_output_dir": True, "save_total_limit": 1}
    assert "resuming" not in run(settings).ok().output
    files = snapshot(finished)
    assert all(files[name.replace("final", f"final-kept-{earlier}")] == name.encode() for name in mine)
    assert [name for name in files if name.startswith("checkpoint-9")] == ["checkpoint-9/notes.txt"]
    assert not (finished / "runs" / earlier).exists()
    assert checkpoints(finished) == [9, 12]
    assert_same_weights(finished / "final", straight / "final")
