import json
import os
import shutil

import pytest
import torch
import transformers
from datasets import Dataset
from huggingface_hub import constants

import hf_ext
from hf_ext.outputs.checkpoints import STAGING, Checkpoint, commit_staged
from hf_ext.system.errors import RunError
from tests.parity import with_lora
from tests.runner.forked import checkpoints, snapshot, weights
from tests.tiny import tiny_model, tiny_tokenizer

ROWS = Dataset.from_list([{"input_ids": [5 + i, 6, 7 + i, 8], "labels": [5 + i, 6, 7 + i, 8]} for i in range(8)])


def trainer(folder, kind=None, config=None, callbacks=None, **settings):
    settings = {"max_steps": 4, "save_steps": 1, "use_cpu": True, "bf16": False, "disable_tqdm": True, **settings}
    args = (config or transformers.TrainingArguments)(str(folder), **settings)
    data = {"train_dataset": ROWS, "eval_dataset": ROWS, "processing_class": tiny_tokenizer()}
    return (kind or hf_ext.Trainer)(tiny_model(), args, callbacks=callbacks, **data)


def test_rotation_goes_by_step_whatever_the_file_times(tmp_path):
    class ReverseTimes(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            later = 4e9 - 1000 * state.global_step
            os.utime(tmp_path / f"checkpoint-{state.global_step}", (later, later))

    trainer(tmp_path, callbacks=[ReverseTimes()], save_total_limit=1).train()
    assert checkpoints(tmp_path) == [4]
    assert Checkpoint(tmp_path / "checkpoint-4").damage() is None


def test_the_best_and_the_newest_are_kept_and_the_best_is_recorded_at_its_real_path(tmp_path):
    best_is_first = {
        "metric_for_best_model": "loss",
        "greater_is_better": True,
        "eval_strategy": "steps",
        "eval_steps": 1,
    }
    paths = []

    class Read(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            saved = tmp_path / f"checkpoint-{state.global_step}/trainer_state.json"
            paths.append(json.loads(saved.read_text())["best_model_checkpoint"])

    trainer(tmp_path, callbacks=[Read()], save_total_limit=1, load_best_model_at_end=True, **best_is_first).train()
    assert checkpoints(tmp_path) == [1, 4]
    assert paths == [str(tmp_path / "checkpoint-1")] * 4


def test_failed_save_keeps_the_old_checkpoint_and_leaves_nothing_half_written(tmp_path):
    class Failing(hf_ext.Trainer):
        def _save_rng_state(self, output_dir):
            if self.state.global_step == 2:
                raise OSError(28, "No space left on device")
            super()._save_rng_state(output_dir)

    with pytest.raises(RunError, match="No space left on device.*checkpoint-1 is whole"):
        trainer(tmp_path, Failing, save_total_limit=1).train()
    assert os.listdir(tmp_path) == ["checkpoint-1"]


def test_another_runs_checkpoints_are_not_rotated(tmp_path):
    trainer(tmp_path, transformers.Trainer, max_steps=7, save_steps=3).train()
    assert checkpoints(tmp_path) == [3, 6, 7]
    trainer(tmp_path, save_steps=2, save_total_limit=1).train()
    assert checkpoints(tmp_path) == [3, 4, 6, 7]


@pytest.mark.parametrize("first", [hf_ext.Trainer, transformers.Trainer])
def test_resumed_run_rotates_the_checkpoints_that_it_came_from(tmp_path, first):
    trainer(tmp_path, first, max_steps=2).train()
    trainer(tmp_path, save_total_limit=2).train(resume_from_checkpoint=True)
    assert checkpoints(tmp_path) == [3, 4]


def test_commit_that_was_killed_while_replacing_a_checkpoint_is_finished_later(tmp_path):
    trainer(tmp_path, max_steps=1).train()
    whole = snapshot(tmp_path)
    shutil.copytree(tmp_path / "checkpoint-1", tmp_path / STAGING / "checkpoint-1")
    (tmp_path / "checkpoint-1/optimizer.pt").unlink()
    commit_staged(tmp_path)
    assert snapshot(tmp_path) == whole


def test_checkpoint_is_whole_at_every_moment_while_one_of_its_files_is_replaced(tmp_path, monkeypatch):
    checkpoint, draft, replace, found = Checkpoint(tmp_path / "checkpoint-1"), tmp_path / "draft", os.replace, []
    checkpoint.path.mkdir()
    (checkpoint.path / "weights").write_text("old")
    checkpoint.seal("run")
    draft.write_text("new")
    monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), found.append(checkpoint.damage())))
    checkpoint.replace_files({"weights": draft})
    assert found == [None] * 3
    (checkpoint.path / "weights").write_text("old")
    assert checkpoint.damage() == "weights no longer holds what was written"


@pytest.mark.parametrize("kinds", [("Trainer", "TrainingArguments"), ("SFTTrainer", "SFTConfig")])
def test_no_file_holds_the_hub_token(tmp_path, kinds):
    kind, config = (getattr(hf_ext, name) for name in kinds)
    run = trainer(tmp_path, kind, config, max_steps=1, hub_token="hf_madeUpForThisTest")
    run.train()
    run.save_model()
    assert not [name for name, content in snapshot(tmp_path).items() if b"madeUpForThisTest" in content]
    assert torch.load(tmp_path / "checkpoint-1/training_args.bin", weights_only=False).max_steps == 1
    assert Checkpoint(tmp_path / "checkpoint-1").manifest
    assert run.args.hub_token == "hf_madeUpForThisTest"


@pytest.mark.parametrize("change", ["none", "resized", "adapted"])
def test_an_adapter_is_saved_as_stock_saves_it_without_asking_the_hub(change, model_dir, tmp_path, monkeypatch):
    def saved(kind, source):
        model = transformers.AutoModelForCausalLM.from_pretrained(model_dir)
        model.name_or_path = model.config.name_or_path = source
        if change == "resized":
            model.resize_token_embeddings(model.config.vocab_size + 2)
        model = with_lora(model, target_modules=["q_proj", *["embed_tokens"] * (change == "adapted")])
        kind(model, transformers.TrainingArguments(str(tmp_path), use_cpu=True)).save_model(str(tmp_path / "saved"))
        return {name: tensor.shape for name, tensor in weights(tmp_path / "saved").items()}

    repo, asked = tmp_path / "cache" / "models--me--tiny", []
    shutil.copytree(model_dir, repo / "snapshots" / ("1" * 40))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("1" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr("peft.utils.save_and_load.check_file_exists_on_hf_hub", lambda *file: asked.append(file))
    ours = saved(hf_ext.Trainer, "me/tiny")
    assert not asked
    assert ours == saved(transformers.Trainer, str(model_dir))
    assert any("embed_tokens" in name for name in ours) == (change != "none")
    saved(transformers.Trainer, "me/tiny")
    assert asked or change == "adapted"


def test_the_adapter_of_a_model_with_a_vocabulary_and_no_embeddings_is_saved(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(conv_dim=[4] * 7, **sizes)).save_pretrained(tmp_path / "a")
    model = transformers.Wav2Vec2ForCTC.from_pretrained(tmp_path / "a")
    model = with_lora(model, target_modules=["q_proj"], task_type=None)
    hf_ext.Trainer(model, transformers.TrainingArguments(str(tmp_path), use_cpu=True)).save_model(str(tmp_path / "b"))
    assert len(weights(tmp_path / "b")) == 2


def test_a_lone_trainer_saves_without_the_other_members_of_the_users_process_group(tmp_path, monkeypatch):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    monkeypatch.setattr("hf_ext.system.ranks._count", lambda more: pytest.fail("It waited for the other member."))
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        trainer(tmp_path, max_steps=1).train()
    finally:
        torch.distributed.destroy_process_group()
    assert Checkpoint(tmp_path / "checkpoint-1").damage() is None
