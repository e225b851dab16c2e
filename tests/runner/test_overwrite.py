"""`overwrite_output_dir` gives up the earlier run only as the new one earns its place."""

import os
import shutil

import pytest

from hf_ext.cli import main
from hf_ext.export.merge import merge
from tests.hub import hub
from tests.runner.faults import KillAfter, Poison, Signal
from tests.runner.forked import assert_same_weights, checkpoints, read, run, snapshot

__all__ = ["hub"]


@pytest.fixture
def again(base, finished):
    return base | {"output_dir": finished, "overwrite_output_dir": True, "seed": 1, "max_steps": 4}


@pytest.mark.parametrize("mistake", [{"lora_target_modules": "q_prj"}, {"max_memory_MB": 1}], ids=["typo", "memory"])
def test_a_launch_that_fails_before_its_first_step_changes_nothing(again, finished, mistake):
    before = snapshot(finished)
    assert run(again | mistake).status == 2
    assert snapshot(finished) == before


def test_a_run_killed_before_its_first_step_leaves_the_earlier_one_to_resume(base, straight, stopped):
    settings = base | {"output_dir": stopped}
    assert run(settings | {"overwrite_output_dir": True, "seed": 1}, KillAfter(seconds=0)).status == -9
    assert f"resuming from {stopped}/checkpoint-10" in run(settings).ok().output
    assert_same_weights(stopped / "final", straight / "final")


def test_the_old_models_stay_until_the_new_one_is_whole_and_no_command_takes_them_for_it(again, finished, hub, capsys):
    merge(finished)
    old_id, card = read(finished / "run.json")["run_id"], finished / "final/README.md"
    card.write_text(card.read_text() + "My notes\n")
    final, merged = snapshot(finished / "final"), snapshot(finished / "merged")

    assert run(again, Signal(step=2)).status == 143
    assert checkpoints(finished) == [2]
    assert (snapshot(finished / "final"), snapshot(finished / "merged")) == (final, merged)
    pushes = [["push", flag, "me/model"] for flag in ("--hub_model_id", "--hub_merged_model_id")]
    for command in (["chat", "--prompt", "cat"], ["eval"], ["merge"], *pushes):
        assert main([*command, str(finished)]) == 2, command
    assert "has not finished" in capsys.readouterr().err and not hub.repos

    output = run(again).ok().output
    assert snapshot(finished / f"final-kept-{old_id}") == {"README.md": final["README.md"]}
    assert snapshot(finished / f"merged-kept-{old_id}") == merged
    assert "My notes" not in card.read_text() and not (finished / "merged").exists()
    assert "merged_eval_loss" not in read(finished / "metrics.json")
    assert f"merged-kept-{old_id}" in output


@pytest.mark.parametrize("name", ["final", "checkpoint-12"])
def test_nothing_is_deleted_through_a_link(name, again, finished, tmp_path):
    elsewhere = shutil.move(finished / name, tmp_path / "elsewhere")
    os.symlink(elsewhere, finished / name)
    before = snapshot(elsewhere)
    run(again).ok()
    assert snapshot(elsewhere) == before
    assert "already trained" in run(again | {"overwrite_output_dir": None}).ok().output


def test_merging_again_keeps_the_users_card_files_and_edits(finished):
    merged = merge(finished)
    for name in ("README.md", "model.gguf", "generation_config.json"):
        (merged / name).write_text("mine")
    merge(finished)
    assert (merged / "README.md").read_text() == (merged / "model.gguf").read_text() == "mine"
    assert snapshot(finished / "merged-kept") == {"generation_config.json": b"mine"}
    assert "eos_token_id" in read(merged / "generation_config.json")


def test_a_merged_folder_of_the_users_own_is_not_the_runs(finished, model_dir, hub):
    shutil.copytree(model_dir, finished / "merged")
    assert main(["push", str(finished), "--hub_merged_model_id", "me/merged"]) == 2
    assert main(["merge", str(finished)]) == 0
    assert snapshot(finished / "merged-kept") == snapshot(model_dir)


def test_a_base_in_the_output_folder_outlasts_an_overwrite(base, model_dir, tmp_path):
    folder = shutil.copytree(model_dir, tmp_path / "model")
    settings = base | {"model_name_or_path": folder, "output_dir": folder, "max_steps": 1}
    run(settings).ok()
    run(settings | {"overwrite_output_dir": True}).ok()
    assert snapshot(model_dir).items() < snapshot(folder).items()


def test_nothing_of_a_merge_of_the_users_own_goes_into_the_next_runs(again, finished, model_dir):
    own = shutil.copytree(model_dir, finished / "merged")
    (own / "special_tokens_map.json").write_text('{"eos_token": "<|im_start|>"}')
    (finished / "checkpoint-12/README.md").write_text("mine")
    before = snapshot(own)
    run(again | {"merge": True}).ok()
    assert snapshot(finished / "merged-kept") == before
    assert not (own / "special_tokens_map.json").exists()
    assert snapshot(finished / "checkpoint-12") == {"README.md": b"mine"}


def test_steps_that_are_all_skipped_do_not_cost_the_earlier_run_its_checkpoints(base, stopped):
    before = snapshot(stopped)
    result = run(base | {"output_dir": stopped, "overwrite_output_dir": True}, Poison(step=1, last=12))
    assert result.status == 1 and "diverged" in result.output
    assert snapshot(stopped) == before
