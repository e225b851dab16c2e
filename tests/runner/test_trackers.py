import builtins
import io
import re
import shutil
import signal
from pathlib import Path

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from tests.hub import TOKEN
from tests.runner.faults import Fault, Signal
from tests.runner.forked import logged, run


class KillAtTheEnd(Fault):
    def on_train_end(self, args, state, control, **kwargs):
        signal.raise_signal(signal.SIGKILL)


class EventsMeetAFullDisk(Fault):
    """From `step` on, what is written to an event file goes to a device that has no room."""

    def on_step_end(self, args, state, control, **kwargs):
        def opened(file, *arguments, real=io.open, **options):
            return real("/dev/full" if "tfevents" in str(file) else file, *arguments, **options)

        if state.global_step == self.step:
            builtins.open = io.open = opened


def test_tensorboard_shows_each_step_once_after_kills(base, straight, tmp_path):
    settings = base | {"output_dir": tmp_path}
    for kill in (Signal(step=3, number=signal.SIGKILL), Signal(step=6, number=signal.SIGKILL), KillAtTheEnd()):
        assert run(settings, kill).status == -signal.SIGKILL
    run(settings).ok()
    (folder,) = (tmp_path / "runs").iterdir()
    simple = event_accumulator.EventAccumulator(str(folder)).Reload()
    served = plugin_event_accumulator.EventAccumulator(str(folder)).Reload()
    for tag, key in (("train/loss", "loss"), ("eval/loss", "eval_loss"), ("train/train_loss", "train_loss")):
        expected = logged(straight, key)
        assert [event.step for event in served.Tensors(tag)] == list(expected)
        assert [event.value for event in simple.Scalars(tag)] == pytest.approx(list(expected.values()))
    assert [event.step for event in simple.Scalars("train/epoch")] == list(range(13))
    assert len(served.Tensors("args/text_summary")) == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's full device")
def test_a_full_disk_under_tensorboard_is_one_message(base, tmp_path):
    result = run(base | {"output_dir": tmp_path}, EventsMeetAFullDisk(step=2))
    assert result.status == 1
    assert result.output.count("No space left") == 1 and "Traceback" not in result.output


def test_no_tracker_gets_a_token_a_path_or_a_variables_value(model_dir, chat_file, tmp_path):
    home = tmp_path / "secret-home"
    shutil.copytree(model_dir, home / "secret-base")
    for name in ("secret-rows.jsonl", "secret-more.jsonl"):
        shutil.copy(chat_file, home / name)
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= dict.fromkeys(["WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(tmp_path))
    env |= {"ROWS": "secret-rows.jsonl", "TAG": "secret-tag", "SEED": "918273645", "ALPHA": "564738"}
    settings = {"model_name_or_path": "secret-base", "dataset": ["${ROWS}", "secret-more.jsonl"], "max_steps": 2}
    settings |= {"run_name": "try-${TAG}", "seed": "${SEED}", "lora_alpha": "${ALPHA}", "learning_rate": 1e-9}
    settings |= {"output_dir": "secret-out", "cache_dir": "secret-cache", "hub_token": TOKEN, "report_to": "all"}
    run(settings, cwd=home, env=env).ok()

    (offline,) = home.glob("secret-out/wandb/offline-run-*")
    (log,), (events,) = offline.glob("*.wandb"), home.glob("secret-out/runs/*/*")
    for sent in (log, events):
        assert all(word in sent.read_bytes() for word in (b"eval/source-2_loss", b"try-${TAG}", b"hidden_size"))
    private = rf"secret-|918273645|564738|{TOKEN}|{re.escape(str(Path.cwd()))}|site-packages|/bin/python"
    for sent in (log, events, *(path for path in offline.glob("files/**/*") if path.is_file())):
        assert not re.findall(rf".{{0,40}}(?:{private}).{{0,40}}".encode(), sent.read_bytes())
