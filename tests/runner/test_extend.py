import math
from pathlib import Path

import pytest
import torch

from hf_ext.cli import main
from tests.runner.faults import KillAtFileOperation, Signal
from tests.runner.forked import assert_same_weights, checkpoints, logged, read, run, snapshot, weights


@pytest.fixture
def constant(base):
    """Epochs of unequal steps, over a source that is drawn anew for each."""
    settings = {key: value for key, value in base.items() if key not in ("max_steps", "warmup_steps", "min_lr")}
    return settings | {"lr_scheduler_type": "constant", "dataset": [{"path": str(base["dataset"]), "weight": 0.7}]}


def test_two_epochs_extended_to_three_end_as_three_in_one_go(constant, tmp_path):
    for name, epochs, more in [("once", 3, {}), ("twice", 2, {}), ("twice", 3, {"extend": True})]:
        run(constant | more | {"output_dir": tmp_path / name, "num_train_epochs": epochs}).ok()
    assert_same_weights(tmp_path / "twice/final", tmp_path / "once/final")
    once, twice = (read(tmp_path / name / "metrics.json") for name in ("once", "twice"))
    assert all(once[key] == twice[key] for key in ("steps", "initial_eval_loss", "eval_loss", "tokens"))


@pytest.mark.parametrize("engine, ranks", [({}, 1), ({"deepspeed": "zero2"}, 2)], ids=["one", "zero2"])
def test_an_extended_run_follows_the_schedule_of_its_new_length(base, engine, ranks, tmp_path):
    settings = base | engine | {"output_dir": tmp_path, "max_steps": 8}
    run(settings | {"max_steps": 4}, ranks=ranks).ok()
    run(settings | {"extend": True}, ranks=ranks).ok()
    cosine = [max(5e-4, 3e-3 * (1 + math.cos(math.pi * (done - 2) / 6)) / 2) for done in range(4, 8)]
    assert [logged(tmp_path, "learning_rate")[step] for step in range(5, 9)] == pytest.approx(cosine)
    assert "already trained" in run(settings, ranks=ranks).ok().output


def test_the_old_model_stays_usable_until_the_new_one_is_whole(base, finished):
    longer, old = base | {"output_dir": finished, "max_steps": 16, "extend": True}, snapshot(finished / "final")
    assert run(longer, Signal(step=14)).status == 143
    assert run(longer, KillAtFileOperation(count=4, part=".final.partial")).status == -9
    assert snapshot(finished / "final") == old
    assert main(["chat", str(finished), "--prompt", "red cat", "--max_new_tokens", "2"]) == 0
    run(longer).ok()
    assert snapshot(finished / "final") != old and checkpoints(finished)[-1] == 16
    assert read(finished / "metrics.json")["steps"] == 16 and not read(finished / "run.json")["extending"]


def test_an_extension_that_fails_before_its_first_step_leaves_the_run_finished(base, finished):
    before = snapshot(finished)
    assert run(base | {"output_dir": finished, "max_steps": 16, "extend": True, "max_memory_MB": 10}).status == 2
    assert {name: snapshot(finished)[name] for name in before} == before


def test_a_merge_is_made_again_for_the_extended_model(base, finished):
    assert main(["merge", str(finished)]) == 0
    old = weights(finished / "merged")
    run(base | {"output_dir": finished, "max_steps": 14, "extend": True, "merge": True}).ok()
    assert not all(torch.equal(old[name], new) for name, new in weights(finished / "merged").items())


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"max_steps": 16}, "to train it longer, pass --extend"),
        ({"max_steps": 8, "extend": True}, "extend only lengthens a run"),
        ({"max_steps": None, "num_train_epochs": 1, "extend": True}, "extend only lengthens a run"),
        ({"max_steps": 16, "extend": True, "learning_rate": 1e-3}, "learning_rate was 0.003"),
    ],
)
def test_what_cannot_be_extended_is_refused_and_left_alone(base, finished, changes, message):
    before = snapshot(finished)
    result = run(base | {"output_dir": finished} | changes)
    assert result.status == 2 and message in result.output
    assert snapshot(finished) == before


def test_a_run_without_a_checkpoint_is_not_trained_again_from_the_start(base, tmp_path):
    settings = base | {"output_dir": tmp_path, "max_steps": 2, "save_strategy": "no", "save_steps": None}
    run(settings).ok()
    result = run(settings | {"max_steps": 4, "extend": True})
    assert result.status == 2 and "cannot be extended" in result.output


def test_extend_takes_the_longest_run_among_the_automatic_folders(base, tmp_path):
    run(base | {"max_steps": 2}, cwd=tmp_path).ok()
    run(base | {"max_steps": 4}, cwd=tmp_path).ok()
    run(base | {"max_steps": 6, "extend": True}, cwd=tmp_path).ok()
    assert [checkpoints(folder)[-1] for folder in sorted(Path(tmp_path, "outputs").iterdir())] == [2, 6]


def test_the_base_of_another_run_outlasts_an_extension(base, tmp_path):
    settings = base | {"finetune_type": "full", "lora_dropout": None, "output_dir": tmp_path, "max_steps": 2}
    run(settings).ok()
    old = weights(tmp_path / "final")
    run(settings | {"max_steps": 3, "extend": True}).ok()
    (kept,) = tmp_path.glob("final-kept*")
    torch.testing.assert_close(weights(kept), old, rtol=0, atol=0)


def test_the_old_merges_loss_is_not_reported_for_the_extended_model(base, finished):
    assert main(["merge", str(finished)]) == 0
    run(base | {"output_dir": finished, "max_steps": 13, "extend": True}).ok()
    assert "merged_eval_loss" not in read(finished / "metrics.json")
