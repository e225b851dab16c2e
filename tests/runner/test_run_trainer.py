import json
import time
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from hf_ext.data.order import collate
from hf_ext.outputs.checkpoints import Checkpoint
from hf_ext.recipe.load import load_recipe
from hf_ext.runner.inputs import prepare
from hf_ext.runner.loop import step_end as trainer
from tests.runner.faults import FullDisk, SaveIsDue, Signal, SlowWriter
from tests.runner.forked import assert_same_weights, checkpoints, flags, logged, read, run, weights
from tests.tiny import tiny_chats


def stock_loss(model, rows):
    return model(**collate(list(rows), 0)).loss


def test_held_out_losses_of_each_source_and_of_all_equal_a_stock_forward_pass(base, model_dir, chat_file, tmp_path):
    other = tmp_path / "other.jsonl"
    other.write_text("".join(json.dumps(row) + "\n" for row in tiny_chats(30, seed=1)))
    settings = base | {"dataset": [str(chat_file), str(other)], "max_steps": 3, "output_dir": tmp_path / "out"}
    run(settings).ok()
    metrics, held_out = read(tmp_path / "out/metrics.json"), prepare(load_recipe(flags(settings)), None)[1].eval
    assert len(held_out) == 2
    groups = {f"eval_{name}_loss": rows for name, rows in held_out.items()}
    groups["eval_loss"] = [row for rows in held_out.values() for row in rows]
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    expected = {f"initial_{key}": stock_loss(model, rows).item() for key, rows in groups.items()}
    model = PeftModel.from_pretrained(model, tmp_path / "out/final")
    expected |= {key: stock_loss(model, rows).item() for key, rows in groups.items()}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_adam_torch_is_torchs_adam_with_decay_on_every_parameter(model_dir, chat_file, tmp_path):
    settings = {"model_name_or_path": model_dir, "dataset": chat_file, "output_dir": tmp_path, "finetune_type": "full"}
    settings |= {"optim": "adam_torch", "weight_decay": 0.1, "adam_beta2": 0.95, "adam_epsilon": 1e-5, "bf16": False}
    settings |= {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {"examples_per_step": 48, "eval_size": 0, "max_steps": 3}
    run(settings).ok()
    model, rows = AutoModelForCausalLM.from_pretrained(model_dir), prepare(load_recipe(flags(settings)), None)[1].train
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, (0.9, 0.95), 1e-5, weight_decay=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        stock_loss(model, rows).backward()
        optimizer.step()
    torch.testing.assert_close(weights(tmp_path / "final"), dict(model.state_dict()), rtol=0, atol=1e-5)


def test_early_stopping_counts_across_a_resume_and_ships_the_best_model(base, chat_file, tmp_path):
    unrelated = tmp_path / "unrelated.jsonl"
    unrelated.write_text(json.dumps({"prompt": "?", "completion": "ZQXJ#@%KWV^&*YFM~" * 4}) + "\n")
    settings = base | {"eval_size": None, "eval_dataset": unrelated, "early_stopping_patience": 3, "eval_steps": 1}
    settings |= {"max_steps": 40, "save_steps": 100, "save_total_limit": 1}
    run(settings | {"output_dir": tmp_path / "straight"}).ok()
    last = read(tmp_path / "straight/metrics.json")["steps"]
    for step in (last - 1, last):
        assert run(settings | {"output_dir": tmp_path / "moved"}, Signal(step=step)).status == 143
    run(settings | {"output_dir": (tmp_path / "moved").rename(tmp_path / "out")}).ok()
    losses, metrics = logged(tmp_path / "out", "eval_loss"), read(tmp_path / "out/metrics.json")
    best = min(list(losses)[1:], key=losses.get)
    assert (metrics["final_step"], metrics["steps"], metrics["eval_loss"]) == (best, best + 3, losses[best])
    assert checkpoints(tmp_path / "out") == [best, best + 3]
    assert_same_weights(tmp_path / "out/final", tmp_path / f"out/checkpoint-{best}")
    assert_same_weights(tmp_path / "out/final", tmp_path / "straight/final")


def test_evaluation_at_an_epochs_end_survives_a_stop_at_that_step(base, tmp_path):
    settings = base | {"output_dir": tmp_path, "eval_strategy": "epoch", "save_strategy": "epoch", "save_steps": None}
    run(settings, Signal(step=7))
    run(settings).ok()
    history = read(tmp_path / "trainer_state.json")["log_history"]
    assert [row["step"] for row in history if "eval_loss" in row] == [0, 7, 12]
    assert checkpoints(tmp_path) == [7, 12]


def test_rank_zero_decides_when_a_save_is_due_and_a_slow_rank_is_waited_for(base, tmp_path):
    settings = base | {"output_dir": tmp_path, "max_steps": 2, "save_steps": 100}
    run(settings, SaveIsDue(rank=0), SlowWriter(rank=1), ranks=2).ok()
    assert checkpoints(tmp_path) == [1, 2]
    for checkpoint in (Checkpoint(tmp_path / "checkpoint-1"), Checkpoint(tmp_path / "checkpoint-2")):
        assert checkpoint.damage() is None
        assert {"rng_state_0.pth", "rng_state_1.pth"} <= checkpoint.manifest["files"].keys()


def saves_take_an_hour():
    hours, write = [], trainer.RunTrainer._save_rng_state
    trainer.RunTrainer._save_rng_state = lambda *arguments: (hours.append(3600), write(*arguments))
    trainer.time = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(hours))


def test_the_time_between_saves_counts_from_the_end_of_a_slow_one(base, tmp_path):
    run(base | {"output_dir": tmp_path, "max_steps": 6, "save_total_limit": 6}, saves_take_an_hour).ok()
    assert checkpoints(tmp_path) == [3, 6]


def test_full_disk_stops_the_run_with_a_message_and_the_last_checkpoint_whole(base, straight, tmp_path):
    settings = base | {"output_dir": tmp_path, "save_total_limit": 1}
    result = run(settings, FullDisk(step=6))
    assert result.status == 1
    assert f"Could not write {tmp_path}/checkpoint-6" in result.output
    assert "checkpoint-3 is whole" in result.output
    assert "Traceback" not in result.output
    assert checkpoints(tmp_path) == [3]
    assert not (tmp_path / ".saving").exists()
    run(settings).ok()
    assert_same_weights(tmp_path / "final", straight / "final")
