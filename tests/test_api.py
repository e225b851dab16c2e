"""`hf_ext.train` and `hf_ext.load`, as a notebook or a script calls them."""

import gc
import json
import logging
import os
import random
import shutil
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from transformers import TrainerCallback

import hf_ext
from hf_ext.data.read.local import without_written
from hf_ext.runner.loop.step_end import RunTrainer
from tests.hub import hub
from tests.notebook import sweep_in_a_kernel
from tests.runner.faults import Signal
from tests.runner.forked import assert_same_weights, checkpoints, command, read, run, snapshot
from tests.tiny import tiny_chats

__all__ = ["hub"]


def table(count=24):
    pairs = [[message["content"] for message in row["messages"]] for row in tiny_chats(count)]
    return pd.DataFrame(pairs, columns=["prompt", "completion"], index=range(count, 0, -1))


@pytest.fixture(scope="module")
def keys(model_dir):
    steps = {"max_steps": np.int64(3), "examples_per_step": 4, "learning_rate": np.float32(1e-3), "eval_size": 4}
    return {"model_name_or_path": model_dir, "dataset": table(), "bf16": False, "use_cpu": True, **steps}


@pytest.fixture(scope="module")
def trained(keys, tmp_path_factory):
    return hf_ext.train(keys, output_dir=tmp_path_factory.mktemp("api") / "run", lora_dropout=0.1)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Steps(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, **kwargs):
        self.seen.append(state.global_step)


def test_a_table_trains_as_the_same_rows_in_a_file_do_on_the_command_line(keys, trained):
    table().to_csv("rows.csv", index=False)
    settings = keys | {"dataset": "rows.csv", "max_steps": 3, "learning_rate": 1e-3, "lora_dropout": 0.1}
    run(settings | {"output_dir": "out"}).ok()
    assert_same_weights("out/final", trained.folder / "final", 1e-6)
    assert trained.metrics["eval_loss"] == pytest.approx(read("out/metrics.json")["eval_loss"])


def test_the_same_call_returns_the_finished_run_and_other_rows_or_settings_get_another_folder(keys):
    keys, steps = keys | {"max_steps": 1, "report_to": []}, Steps()
    first = hf_ext.train(**keys)
    assert first.folder == Path("outputs/run").absolute()
    assert hf_ext.train(**keys | {"dataset": table().to_dict("records")}, callbacks=[steps]) == first
    assert not steps.seen
    edited = table().replace({table().iloc[9, 1]: "another answer"})
    assert hf_ext.train(keys, dataset=edited).folder.name == "run-2"
    assert hf_ext.train(keys, learning_rate=2e-3).folder.name == "run-3"
    with pytest.raises(hf_ext.UserError, match="the data has changed"):
        hf_ext.train(keys, dataset=edited, output_dir=first.folder)


def test_an_interrupt_saves_the_step_and_the_same_call_ends_with_a_straight_runs_weights(keys, trained):
    keys, steps = keys | {"output_dir": "out", "lora_dropout": 0.1}, Steps()
    with pytest.raises(KeyboardInterrupt, match="Saved step 2") as kept:
        hf_ext.train(keys, callbacks=[Signal(step=2, number=signal.SIGINT)])
    assert checkpoints("out") == [2]
    assert kept.tb and not [found for found in gc.get_objects() if type(found) is RunTrainer]
    with pytest.raises(hf_ext.UserError, match="has not finished"):
        hf_ext.load("out")
    with ThreadPoolExecutor() as other_thread:
        other_thread.submit(hf_ext.train, keys, callbacks=[steps]).result()
    assert steps.seen == [3]
    assert_same_weights("out/final", trained.folder / "final")


def test_sigterm_reaches_the_users_handler_once_the_step_is_saved(keys):
    saved = []
    before = signal.signal(signal.SIGTERM, lambda *_: saved.append(checkpoints("out")))
    try:
        with pytest.raises(hf_ext.RunError, match="SIGTERM"):
            hf_ext.train(keys, output_dir="out", callbacks=[Signal(step=1)])
    finally:
        signal.signal(signal.SIGTERM, before)
    assert saved == [[1]]


def test_the_commands_find_the_rows_in_a_folder_that_has_moved_to_a_machine_without_the_cache(trained):
    moved, env = shutil.copytree(trained.folder, Path("moved")), {"HF_DATASETS_CACHE": str(Path("cache").absolute())}
    (stored,) = moved.glob("rows-*/dataset.jsonl")
    assert read("moved/recipe.json")["dataset"] == stored.relative_to(moved).as_posix()
    output = command(["eval", "moved", "--json"], env=env).ok().output
    assert json.loads(output[output.index("{") :])["held out"]["trained"]["loss"] == pytest.approx(
        trained.metrics["eval_loss"], rel=1e-4
    )
    command(["merge", "moved"], env=env).ok()
    assert hf_ext.load("moved/merged").metrics["merged_eval_loss"] > 0
    assert "rows-" not in Path("moved/final/README.md").read_text()
    assert "already trained" in run({"output_dir": "moved"}, recipe="moved/recipe.json", env=env).ok().output
    run({"output_dir": "again"}, recipe="moved/recipe.json", env=env).ok()
    assert_same_weights("again/final", trained.folder / "final", 1e-6)
    assert Path("again", stored.relative_to(moved)).read_bytes() == stored.read_bytes()
    assert without_written(Path(), [str(path) for path in stored.parent.iterdir()], None) == []


def test_overwriting_replaces_the_stored_rows_after_a_step_and_keeps_the_users_files(keys, trained):
    folder = shutil.copytree(trained.folder, Path("out"))
    (old,) = folder.glob("rows-*")
    (old / "notes.txt").write_text("mine")
    keys, before = keys | {"dataset": table(30), "output_dir": folder, "overwrite_output_dir": True}, snapshot(folder)

    class Fails(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        hf_ext.train(keys, callbacks=[Fails])
    assert snapshot(folder) == before
    hf_ext.train(keys, max_steps=1)
    assert [path.name for path in old.iterdir()] == ["notes.txt"]
    assert [len(path.read_text().splitlines()) for path in folder.glob("rows-*/dataset.jsonl")] == [30]


def test_the_stored_rows_are_not_pushed(keys, hub):
    pushing = {"push_to_hub": True, "hub_model_id": "me/model", "hub_strategy": "every_save"}
    hf_ext.train(keys, **pushing, dataset=table().assign(note="private remark"), max_steps=1)
    files = hub.repos["me/model"].files
    assert "adapter_model.safetensors" in files
    assert not [name for name, content in files.items() if b"private remark" in content or b"rows-" in content]


def test_predict_gives_the_greedy_answers_of_the_loaded_model(trained):
    model, tokenizer = hf_ext.load(trained.folder).model()
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "red cat"}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, max_new_tokens=4, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert trained.predict(["red cat"], max_new_tokens=4) == [tokenizer.decode(ids, skip_special_tokens=True)]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"learning_rat": 1}, 'hf_ext.train: unknown key "learning_rat". Did you mean'),
        ({"help": True}, 'unknown key "help"'),
        ({"callbacks": Steps()}, "must be a list"),
        ({"callbacks": [print]}, "must be a TrainerCallback"),
        ({"model_name_or_path": torch.nn.Identity()}, "model_name_or_path is a Identity"),
    ],
)
def test_a_wrong_argument_is_an_exception_that_names_it(keys, wrong, message):
    with pytest.raises(hf_ext.UserError, match=message):
        hf_ext.train(keys, **wrong)
    assert not Path("outputs").exists()


def process():
    loggers = [logging.getLogger(name) for name in ("", "transformers", "torch", "datasets")]
    return {
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "environment": dict(os.environ),
        "gc": (gc.isenabled(), gc.get_freeze_count() > 0, gc.get_threshold()),
        "logging": (logging.root.manager.disable, [(logger.level, logger.handlers[:]) for logger in loggers]),
        "warnings": (warnings.filters[:], warnings.showwarning),
        "accelerate": [dict(state._shared_state) for state in (PartialState, AcceleratorState, GradientState)],
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.nn.functional.linear, dist.group.WORLD),
        "flags": (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic),
        "sys": (sys.argv[:], sys.excepthook, sys.stdout, sys.stderr, os.getcwd()),
        "running": (set(threading.enumerate()), psutil.Process().children()),
    }


def test_the_process_is_left_as_it_was_found_and_the_users_own_logs_show_meanwhile(keys, caplog):
    class Speaks(TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            logging.getLogger("mine").warning("heard")

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=7)
    with torch.no_grad():
        before = process()
        low = hf_ext.train(keys, bf16=True, full_determinism=True, merge=True, max_steps=1, callbacks=[Speaks()])
        full = hf_ext.train(keys, log_level="error", max_steps=1)
        full.predict(["red"], max_new_tokens=1)
        assert process() == before
    assert [read(each.folder / "run.json")["hardware"]["precision"] for each in (low, full)] == ["bf16", "fp32"]
    assert (accelerator.mixed_precision, accelerator.gradient_accumulation_steps) == ("no", 7)
    assert "heard" in caplog.messages


def test_several_gpus_without_a_launcher_are_named_and_one_is_used(keys, monkeypatch, capsys):
    class SeesFour(TrainerCallback):
        def on_init_end(self, args, state, control, **kwargs):
            args._n_gpu = 4  # as upstream sets it on such a machine

        def on_train_begin(self, args, state, control, **kwargs):
            assert (args.n_gpu, args.train_batch_size) == (1, 4)

    monkeypatch.setattr("hf_ext.engines.relaunch._gpus_without_ranks", lambda recipe: 4)
    assert hf_ext.train(keys, max_steps=1, callbacks=[SeesFour()]).metrics["steps"] == 1
    assert capsys.readouterr().err.count("first of 4 GPUs") == 1


@dataclass
class Script:
    """What each rank runs, in the place of a command."""

    keys: dict
    own_group: bool

    def __call__(self):
        if self.own_group:
            dist.init_process_group("gloo")
        before = process()
        for rate in (1e-3, 2e-3):
            found = hf_ext.train(self.keys, learning_rate=rate, merge=True)
            assert (found.folder / "merged").is_dir() and found.metrics["merged_eval_loss"] > 0
        if os.environ["RANK"] == "1":
            assert len(found.predict(["red"], max_new_tokens=1)) == 1
        with pytest.raises(hf_ext.UserError, match="ranks have different data"):
            hf_ext.train(self.keys, dataset=table(30 + int(os.environ["RANK"])))
        assert process() == before
        if not self.own_group:
            dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        dist.destroy_process_group()
        sys.exit(int(total.item() != 2))


@pytest.mark.parametrize(("engine", "own_group"), [({}, True), ({"deepspeed": "zero3"}, False)])
def test_two_ranks_train_twice_and_each_gets_the_delivered_run(keys, trained, engine, own_group):
    command([], Script(keys | engine, own_group), ranks=2).ok()
    assert [read(f"outputs/{name}/run.json")["hardware"]["processes"] for name in ("run", "run-2")] == [2, 2]
    assert read("outputs/run/metrics.json")["initial_eval_loss"] == pytest.approx(trained.metrics["initial_eval_loss"])


def test_a_sweep_in_a_notebook_shows_its_progress_survives_an_interrupt_and_gives_its_memory_back(model_dir):
    table().to_pickle("table.pickle")
    found = sweep_in_a_kernel({"model_name_or_path": str(model_dir), "use_cpu": True}, "table.pickle")
    assert found.folders == ["run", "run-2", "run-3", "run-4"]
    assert "100%|" in found.first_output and not {"<table", "[WARNING]"} & set(found.first_output.split())
    assert (found.interrupted_by, found.resumed_steps) == ("KeyboardInterrupt", [3])
    assert [type(answer) for answer in found.answers] == [str, str]
    assert max(found.megabytes) < 1.1 * found.megabytes[0]
