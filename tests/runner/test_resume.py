import json
import re
import shutil

import pytest
import transformers
from peft import PeftModel

from hf_ext.outputs.checkpoints import Checkpoint, list_checkpoints
from hf_ext.runner.resume import newest_whole, refuse_other_engine
from hf_ext.system.errors import UserError
from tests.runner.faults import Signal
from tests.runner.forked import assert_same_weights, checkpoints, logged, read, run, snapshot


def test_run_stopped_at_an_epochs_end_in_the_next_and_at_its_last_step_matches_straight_run(base, straight, tmp_path):
    settings = base | {"output_dir": tmp_path}
    for step in (7, 8, 12):
        assert run(settings, Signal(step=step)).status == 143
        assert checkpoints(tmp_path)[-1] == step
        assert not (tmp_path / "final").exists()
    assert "resuming from" in run(settings).ok().output
    assert_same_weights(tmp_path / "final", straight / "final")
    for key in ("loss", "learning_rate", "grad_norm", "eval_loss"):
        assert logged(tmp_path, key) == logged(straight, key)
    for key in ("train_loss", "initial_eval_loss", "eval_loss", "steps", "tokens"):
        assert read(tmp_path / "metrics.json")[key] == read(straight / "metrics.json")[key]


@pytest.mark.parametrize(
    "kind",
    [{"finetune_type": "full", "lora_dropout": None}, {"finetune_type": "qlora", "bf16": True, "optim": "adamw_8bit"}],
    ids=["full", "qlora"],
)
def test_other_kinds_of_tuning_resume_bit_for_bit(base, tmp_path, kind):
    settings = base | kind | {"max_steps": 5}
    run(settings | {"output_dir": tmp_path / "a"}).ok()
    run(settings | {"output_dir": tmp_path / "b", "resume_from_checkpoint": tmp_path / "a/checkpoint-3"}).ok()
    assert_same_weights(tmp_path / "a/final", tmp_path / "b/final")


def test_deleted_final_is_written_again_from_the_last_checkpoint(base, straight, finished):
    shutil.rmtree(finished / "final")
    assert "checkpoint-12" in run(base | {"output_dir": finished}).ok().output
    assert_same_weights(finished / "final", straight / "final")


def test_refusal_on_two_ranks_is_printed_once(base, stopped):
    result = run(base | {"output_dir": stopped, "deepspeed": "zero2"}, ranks=2)
    assert result.statuses[0] == 2
    assert result.output.count('deepspeed was unset and is now "zero2"') == 1


def test_stream_resumes_past_its_first_pass(base, chat_file, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(chat_file.read_text().splitlines(keepends=True)[:10]))
    settings = base | {"dataset": rows, "streaming": True, "eval_size": None, "max_steps": 8}
    run(settings | {"output_dir": tmp_path / "a"}).ok()
    assert run(settings | {"output_dir": tmp_path / "b"}, Signal(step=4)).status == 143
    run(settings | {"output_dir": tmp_path / "b"}).ok()
    assert read(tmp_path / "b/metrics.json")["steps"] == 8
    assert_same_weights(tmp_path / "a/final", tmp_path / "b/final")


@pytest.mark.parametrize("harm", ["delete", "empty", "halve", "zero a byte"])
def test_harm_to_any_one_file_loses_only_that_checkpoint(stopped, harm):
    run_id, files = read(stopped / "run.json")["run_id"], snapshot(stopped / "checkpoint-10")
    assert {"optimizer.pt", "adapter_model.safetensors", "rng_state.pth", "manifest.json"} <= files.keys()
    for name, content in files.items():
        file = stopped / "checkpoint-10" / name
        head, tail = content[: len(content) // 2], content[len(content) // 2 :]
        harmed = {"empty": b"", "halve": head, "zero a byte": head + re.sub(rb"[^\0]", b"\0", tail, count=1)}
        file.unlink() if harm == "delete" else file.write_bytes(harmed[harm])
        assert newest_whole(list_checkpoints(stopped)).step == 9, name
        assert Checkpoint(file.parent).run_id == run_id, name
        file.write_bytes(content)
    assert newest_whole(list_checkpoints(stopped)).step == 10


@pytest.mark.parametrize("name", ["optimizer.pt", "manifest.json"])
def test_damaged_checkpoint_is_passed_over_with_a_line(base, straight, stopped, name):
    file = stopped / "checkpoint-10" / name
    file.write_bytes(bytes(file.stat().st_size))  # what a power cut can leave
    output = run(base | {"output_dir": stopped}).ok().output
    assert f"Passing over {stopped}/checkpoint-10: {name}" in output
    assert_same_weights(stopped / "final", straight / "final")
    assert checkpoints(stopped) == [9, 12]


def test_changed_settings_are_refused_by_name(base, stopped):
    before = snapshot(stopped)
    result = run(base | {"output_dir": stopped, "examples_per_step": 4, "seed": 1})
    assert result.status == 2
    assert "examples_per_step was 6 and is now 4" in result.output
    assert "seed was 42 and is now 1" in result.output
    assert snapshot(stopped) == before


def test_changed_data_row_is_refused(base, chat_file, stopped, tmp_path):
    edited = tmp_path / chat_file.name
    edited.write_text(chat_file.read_text().replace("red", "blue", 1))
    result = run(base | {"output_dir": stopped, "dataset": edited})
    assert result.status == 2
    assert f"the data has changed ({edited})" in result.output


def test_harmless_changes_take_effect_and_leave_the_weights_alone(base, chat_file, straight, stopped, tmp_path):
    moved = shutil.copy(chat_file, tmp_path)
    harmless = {"save_steps": 1, "save_total_limit": 5, "eval_steps": 1, "report_to": "none", "dataset": moved}
    run(base | harmless | {"output_dir": stopped}).ok()
    assert checkpoints(stopped) == [9, 10, 11, 12]
    assert list(logged(stopped, "eval_loss")) == [0, 11, 12]
    assert_same_weights(stopped / "final", straight / "final")


def test_another_folder_is_only_read_and_the_runs_own_checkpoints_then_come_first(base, straight, stopped, tmp_path):
    before, own = snapshot(stopped), tmp_path / "own"
    settings = base | {"output_dir": own, "resume_from_checkpoint": stopped}
    assert run(settings, Signal(step=11)).status == 143
    assert str(own / "checkpoint-11") in run(settings).ok().output
    assert_same_weights(own / "final", straight / "final")
    assert snapshot(stopped) == before


def test_named_checkpoint_of_other_settings_is_refused(base, stopped, tmp_path):
    alone = shutil.move(stopped / "checkpoint-9", tmp_path / "kept")
    result = run(base | {"output_dir": tmp_path / "own", "resume_from_checkpoint": alone, "learning_rate": 0.01})
    assert result.status == 2
    assert "learning_rate was 0.003 and is now 0.01" in result.output


def test_checkpoint_without_optimizer_state_keeps_the_schedule_and_says_so(base, straight, tmp_path):
    settings = base | {"output_dir": tmp_path, "save_only_model": True}
    run(settings, Signal(step=5))
    assert "has no optimizer state" in run(settings).ok().output
    assert logged(tmp_path, "learning_rate") == logged(straight, "learning_rate")


def test_optimizer_state_of_another_engine_is_refused(stopped):
    refuse_other_engine(stopped / "checkpoint-10", "Trainer")
    with pytest.raises(UserError, match="Trainer's optimizer state, which FSDP cannot read"):
        refuse_other_engine(stopped / "checkpoint-10", "FSDP")
    (stopped / "checkpoint-10/optimizer.pt").unlink()
    with pytest.raises(UserError, match="no optimizer state, and DeepSpeed cannot"):
        refuse_other_engine(stopped / "checkpoint-10", "DeepSpeed")


def test_resumed_run_follows_the_plan_of_its_first_launch(base, stopped):
    record = read(stopped / "checkpoint-10/run.json")
    record["plan"]["token_budget"] //= 2
    (stopped / "checkpoint-10/run.json").write_text(json.dumps(record))
    Checkpoint(stopped / "checkpoint-10").seal(record["run_id"])
    run(base | {"output_dir": stopped}).ok()
    assert read(stopped / "run.json")["plan"]["token_budget"] == record["plan"]["token_budget"]


def test_stock_trainer_resumes_from_a_checkpoint(model_dir, stopped, tmp_path):
    checkpoint = stopped / "checkpoint-10"
    base_model = transformers.AutoModelForCausalLM.from_pretrained(model_dir)
    model = PeftModel.from_pretrained(base_model, checkpoint, is_trainable=True)
    args = transformers.TrainingArguments(tmp_path / "stock", max_steps=12, use_cpu=True, save_strategy="no")
    rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 8
    trainer = transformers.Trainer(model, args, train_dataset=rows)
    trainer.train(resume_from_checkpoint=str(checkpoint))
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {12}


@pytest.mark.parametrize(
    ("saved", "now"),
    [({"compile": True}, {"torch_compile": False}), ({"of_another_release": 1}, {})],
    ids=["compiling turned off", "unknown field"],
)
def test_saved_plan_that_no_longer_applies_is_made_again(saved, now, base, straight, stopped):
    record = read(stopped / "checkpoint-10/run.json")
    (stopped / "checkpoint-10/run.json").write_text(json.dumps(record | {"plan": record["plan"] | saved}))
    Checkpoint(stopped / "checkpoint-10").seal(record["run_id"])
    assert "Planning the step again" in run(base | now | {"output_dir": stopped}).ok().output
    assert read(stopped / "run.json")["plan"]["compile"] is False
    assert_same_weights(stopped / "final", straight / "final", 1e-6)


def test_finished_stream_is_already_trained_only_while_the_rows_that_it_trained_are_unchanged(base, tmp_path):
    rows = [json.dumps({"text": f"red cat {number}"}) + "\n" for number in range(3000)]
    file = tmp_path / "rows.jsonl"
    file.write_text("".join(rows))
    stream = {"dataset": file, "streaming": True, "train_sampling_strategy": "sequential", "output_dir": tmp_path / "a"}
    settings = base | stream | {"examples_per_step": 1100, "max_steps": 2, "report_to": "none"}
    run(settings).ok()
    for line, outcome in ((2900, "already trained"), (2100, "holds a different run")):
        rows[line] = rows[line].replace("red", "blue")
        file.write_text("".join(rows))
        assert outcome in run(settings).output


def test_a_users_model_in_a_checkpoint_is_not_resumed_in_place_of_the_adapter(base, model_dir, stopped):
    shutil.copy(model_dir / "model.safetensors", stopped / "checkpoint-10")
    result = run(base | {"output_dir": stopped})
    assert result.status == 2 and "model.safetensors that the run did not write" in result.output
