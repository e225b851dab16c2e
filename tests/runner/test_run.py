import os
import pty
import re
import subprocess
import sys
import termios
from dataclasses import dataclass

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hf_ext.export.merge import merge
from tests.hub import TOKEN, hub  # noqa: F401
from tests.runner.faults import NoSpaceForLogs, Signal
from tests.runner.forked import assert_same_weights, checkpoints, logged, read, run, snapshot


def test_output_folder_has_the_documented_files(straight):
    assert sorted(path.name for path in straight.iterdir()) == [
        *[".lock", "checkpoint-12", "checkpoint-9", "final", "metrics.json", "recipe.json", "report.html"],
        *["run.json", "runs", "samples.json", "trainer_state.json"],
    ]
    record, metrics = read(straight / "run.json"), read(straight / "metrics.json")
    assert (record["format_version"], record["trained"], record["stock_reason"]) == (2, True, None)
    assert record["plan"]["token_budget"] > 0
    assert metrics["train_loss"] == pytest.approx(sum(logged(straight, "loss").values()) / 12)
    assert metrics["eval_loss"] < metrics["initial_eval_loss"]
    assert metrics["tokens_per_second"] == pytest.approx(metrics["tokens"] / metrics["train_runtime"])
    assert metrics["peak_memory_MB"] > 50


def test_tensorboard_has_one_curve_for_a_resumed_run(base, straight, stopped):
    run(base | {"output_dir": stopped}).ok()
    (folder,) = (stopped / "runs").iterdir()
    curve = {event.step: event.value for event in EventAccumulator(str(folder)).Reload().Scalars("train/loss")}
    assert curve == pytest.approx(logged(straight, "loss"))


def test_piped_output_is_the_plan_plain_progress_lines_and_the_result(base, tmp_path):
    lines = run(base, cwd=tmp_path, env={"COLUMNS": "80"}).ok().output.splitlines()
    assert (tmp_path / "outputs/run/final").is_dir()
    steps = [line for line in lines if line.startswith("step")]
    assert len(steps) == 10
    assert re.fullmatch(r"step 12/12  loss \d\.\d{3}  [\d,]+ tokens/s  0s left", steps[-1])
    labels = [line.split()[0] for line in lines if line not in steps and not line.startswith(" ")]
    result = "Trained Loss Score Verdict Model Report Try Load"
    assert " ".join(labels) == f"Model Data Steps Machine Plan Output Held-out {result}"
    assert all(len(line) <= 80 for line in lines if str(base["model_name_or_path"]) not in line)


@dataclass
class OnTerminal:
    path: str

    def __call__(self):
        os.dup2(os.open(self.path, os.O_WRONLY | os.O_NOCTTY), 2)


def test_progress_bar_fits_80_columns(base, tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    run(base | {"max_steps": 3}, OnTerminal(os.ttyname(terminal)), cwd=tmp_path).ok()
    bars = [line for line in os.read(screen, 2**16).decode().splitlines() if "%|" in line]
    os.close(screen), os.close(terminal)
    assert re.fullmatch(r"100%\|.{5,}\| step 3/3  loss \S+  \S+ tokens/s  0s left", bars[-1])
    assert max(map(len, bars)) <= 80


def test_recipe_json_trains_the_same_model_again(straight, tmp_path):
    run(read(straight / "recipe.json") | {"output_dir": tmp_path}).ok()
    assert_same_weights(tmp_path / "final", straight / "final")


def test_finished_run_is_not_trained_again_and_completes_a_merge_once(base, finished):
    trained = snapshot(finished / "checkpoint-12"), (finished / "final/adapter_model.safetensors").stat().st_mtime_ns
    settings = base | {"output_dir": finished, "merge": True}
    assert "already trained" in run(settings).ok().output
    metrics, merged_at = read(finished / "metrics.json"), (finished / "merged/config.json").stat().st_mtime_ns
    assert metrics["merged_eval_loss"] == pytest.approx(metrics["eval_loss"], rel=0.01)
    run(settings).ok()
    assert (finished / "merged/config.json").stat().st_mtime_ns == merged_at
    assert trained == (
        snapshot(finished / "checkpoint-12"),
        (finished / "final/adapter_model.safetensors").stat().st_mtime_ns,
    )


def test_wandb_gets_every_launch_under_one_run(base, tmp_path):
    settings = base | {"output_dir": tmp_path / "out", "report_to": "wandb", "wandb_project": "my-project"}
    settings |= {"hub_token": TOKEN}
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= dict.fromkeys(["WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(tmp_path))
    assert run(settings, Signal(step=11), env=env).status == 143
    run(settings, env=env).ok()
    logs = list((tmp_path / "out/wandb").glob(f"offline-run-*/run-{read(tmp_path / 'out/run.json')['run_id']}.wandb"))
    assert len(logs) == 2
    assert all(b"my-project" in log.read_bytes() and b"train/loss" in log.read_bytes() for log in logs)
    assert not [name for name, content in snapshot(tmp_path).items() if TOKEN.encode() in content]


def test_failed_push_leaves_all_output_whole_and_the_same_command_completes_it_once(base, hub, tmp_path):  # noqa: F811
    settings = base | {"output_dir": tmp_path, "max_steps": 3, "push_to_hub": True, "hub_model_id": "me/model"}
    settings |= {"hub_max_retries": 0, "hub_token": TOKEN}
    hub.fail("commit", 500)
    result = run(settings, env=hub.environment)
    assert result.status == 1
    assert f"hf-ext push {tmp_path}" in result.output
    assert {"final/README.md", "metrics.json", "trainer_state.json", "report.html"} <= snapshot(tmp_path).keys()
    assert not [name for name, content in snapshot(tmp_path).items() if TOKEN.encode() in content]
    assert "already trained" in run(settings, env=hub.environment).ok().output
    hub.repos["me/model"].assert_holds(tmp_path / "final")
    hub.fail("commit", 500)
    assert "is already in me/model" in run(settings, env=hub.environment).ok().output


def test_the_same_command_pushes_whatever_a_repo_does_not_hold(base, hub, finished):  # noqa: F811
    settings = base | {"output_dir": finished, "merge": True, "push_to_hub": True, "hub_token": TOKEN}
    run(settings | {"hub_model_id": "me/model"}, env=hub.environment).ok()
    settings |= {"hub_merged_model_id": "me/model"}
    run(settings, env=hub.environment).ok()
    hub.repos["me/model"].assert_holds(finished / "merged")
    assert read(finished / "run.json")["pushed_to"] == {"me/model": "merged"}
    merge(finished)
    assert read(finished / "run.json")["pushed_to"] == {}
    assert "Pushed" in run(settings, env=hub.environment).ok().output


def test_refused_token_stops_the_run_before_training(base, hub, tmp_path):  # noqa: F811
    settings = base | {"output_dir": tmp_path, "push_to_hub": True, "hub_model_id": "me/model", "hub_token": "hf_other"}
    assert run(settings, env=hub.environment).status == 2
    assert not (tmp_path / "trainer_state.json").exists()


def test_disk_that_fills_between_checkpoints_is_one_message(base, tmp_path):
    result = run(base | {"output_dir": tmp_path}, NoSpaceForLogs())
    assert result.status == 1
    assert result.output.splitlines()[-1].startswith("The disk is full")


def test_bad_data_is_one_message_and_leaves_no_folder(base, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"colour": "red"}\n')
    result = run(base | {"dataset": tmp_path / "rows.jsonl"}, cwd=tmp_path)
    assert result.status == 2
    assert "rows.jsonl" in result.output
    assert "Traceback" not in result.output
    assert checkpoints(tmp_path) == [] and not (tmp_path / "outputs").exists()


def test_bad_recipe_is_refused_before_the_trainer_is_imported(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "hf_ext.run", "sft_qlora", "--lora_r", "eight"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    (message,) = [line for line in result.stderr.splitlines() if not line.startswith("import time")]
    assert result.returncode == 2
    assert "lora_r" in message
    assert not re.search(r"\| +(transformers\.trainer|datasets)$", result.stderr, re.MULTILINE)
