import shlex

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from hf_ext.callbacks import HubPushCallback
from hf_ext.export.push import push
from hf_ext.system.errors import RunError, UserError
from tests.callbacks.stock import TRAINERS, At, stock_trainer
from tests.hub import TOKEN, StoredRepo

SAVING = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "learning_rate": 1e-2}


@pytest.mark.parametrize("kind", TRAINERS)
def test_the_trained_model_arrives_and_no_secret_does(hub, tmp_path, kind, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_someoneElse")
    (tmp_path / ".env").write_text("PASSWORD=1")
    trainer = stock_trainer(kind, tmp_path, [HubPushCallback("me/model")], hub_token=TOKEN, max_steps=2, **SAVING)
    trainer.train()
    repo = hub.repos["me/model"]
    assert repo.private and repo.commits == ["Checkpoint at step 1", "Trained for 2 steps"]
    assert not {".env", "training_args.bin", "optimizer.pt", "trainer_state.json"} & repo.files.keys()
    assert not (tmp_path / "hub_upload").exists()
    loader = AutoModelForSeq2SeqLM if kind == "Seq2SeqTrainer" else AutoModelForCausalLM
    loaded = loader.from_pretrained(repo.download(tmp_path / "download"))
    torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict(), atol=0, rtol=0)
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_training_and_rotation_go_on_during_a_slow_upload(hub, tmp_path, capsys):
    hub.commits_open.clear()
    callbacks = [At(on_train_end=lambda **_: hub.commits_open.set()), HubPushCallback("me/model")]
    trainer = stock_trainer("Trainer", tmp_path, callbacks, lora=True, **SAVING)
    trainer.train()
    repo = hub.repos["me/model"]
    assert repo.commits == ["Checkpoint at step 1", "Trained for 4 steps"]
    assert "Step 2 is not pushed" in capsys.readouterr().err
    torch.testing.assert_close(load(repo.files["adapter_model.safetensors"]), get_peft_model_state_dict(trainer.model))


def test_an_outage_at_the_start_and_at_a_checkpoint_is_reported_and_survived(hub, tmp_path, capsys):
    hub.fail("create", 503, times=3)
    stock_trainer("Trainer", tmp_path, [HubPushCallback("me/model", max_retries=0)], max_steps=2, **SAVING).train()
    assert "Step 1 is not pushed, and training goes on" in capsys.readouterr().err
    assert hub.repos["me/model"].commits == ["Trained for 2 steps"]


def test_a_failed_last_push_keeps_the_model_for_the_command_in_its_message(hub, tmp_path):
    hub.fail("commit", 500, times=2)
    trainer = stock_trainer("Trainer", tmp_path, [HubPushCallback("me/model", max_retries=1)], lora=True, max_steps=1)
    with pytest.raises(RunError) as failure:
        trainer.train()
    _, _, folder, _, repo_id = shlex.split(str(failure.value).partition("To push it: ")[2])
    push(folder, repo_id)
    pushed = load(hub.repos["me/model"].files["adapter_model.safetensors"])
    torch.testing.assert_close(pushed, get_peft_model_state_dict(trainer.model))


def test_a_public_repo_is_refused_before_the_first_step(hub, tmp_path):
    hub.repos["me/model"] = StoredRepo(private=False)
    trainer = stock_trainer("Trainer", tmp_path, [HubPushCallback("me/model")])
    with pytest.raises(UserError, match="public repo"):
        trainer.train()
    assert trainer.state.global_step == 0
