"""The callbacks with models and habits that recipes never have."""

import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load, load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.trainer_utils import HPSearchBackend

from hf_ext.callbacks import HubPushCallback, MinLRCallback, NEFTuneCallback, SavePeftModelCallback
from hf_ext.export.push import push
from hf_ext.system.errors import RunError, UserError
from tests.callbacks.stock import At, stock_trainer
from tests.tiny import tiny_model

SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2, "learning_rate": 1e-2}


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=torch.tensor([[5, 6, 7]])).logits


def lora(**settings):
    return LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, **settings)


def adapted(model, how):
    if how == "prompt":
        return get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "mine")
    if how.startswith("add_adapter"):
        if how.endswith("twice"):
            model.add_adapter(lora(r=2))
        model.add_adapter(lora(modules_to_save=["norm"]), "mine" if how.endswith("twice") else None)
        return model
    model = get_peft_model(model, lora(task_type="CAUSAL_LM"), "mine" if how == "named" else "default")
    if how != "named":
        model.add_adapter("mine", lora(task_type="CAUSAL_LM", r=2))
        model.base_model.set_adapter(["default", "mine"]) if how == "together" else model.set_adapter("mine")
    return model


@pytest.mark.parametrize(
    "how", ["named", "beside the default", "together", "prompt", "add_adapter", "add_adapter twice"]
)
def test_stock_peft_loads_each_kind_of_adapter_with_its_effect(hub, tmp_path, model_dir, how):
    def base():
        return AutoModelForCausalLM.from_pretrained(model_dir)

    model, callbacks = adapted(base(), how), [SavePeftModelCallback(), HubPushCallback("me/model")]
    stock_trainer("Trainer", tmp_path, callbacks, model=model, **SAVING).train()
    expected = logits(model)
    assert not torch.allclose(expected[:, -3:], logits(base()), atol=1e-3)
    pushed = hub.repos["me/model"]
    assert not any(str(model_dir).encode() in content for content in pushed.files.values())
    for folder in (tmp_path / "adapter_model", pushed.download(tmp_path / "download")):
        loaded = PeftModel.from_pretrained(base(), folder, strict_adapter_check="error")
        if how == "together":
            loaded.load_adapter(folder / "mine", "mine")
            loaded.base_model.set_adapter(["default", "mine"])
        torch.testing.assert_close(logits(loaded), expected)
        assert (folder / "default/adapter_model.safetensors").exists() == how.endswith(("default", "twice"))
    if how != "together":
        torch.testing.assert_close(
            logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter_model")), expected
        )
    if isinstance(model, PeftModel) and how not in ("together", "prompt"):
        resumed = stock_trainer("Trainer", tmp_path / "again", [], model=adapted(base(), how), **SAVING)
        resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
        torch.testing.assert_close(logits(resumed.model), expected)


@pytest.mark.parametrize("named", [False, True])
def test_each_trial_has_its_own_folder_and_none_is_pushed(hub, tmp_path, monkeypatch, named):
    class Trial(SimpleNamespace):
        """All that Trainer asks of Optuna's."""

    monkeypatch.setattr("transformers.integrations.integration_utils.is_optuna_available", lambda: True)
    monkeypatch.setitem(sys.modules, "optuna", SimpleNamespace(trial=SimpleNamespace(BaseTrial=Trial)))
    trainer = stock_trainer("Trainer", tmp_path, [SavePeftModelCallback(), HubPushCallback("me/model")], True, **SAVING)
    trainer.train()
    earlier = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    commits = list(hub.repos["me/model"].commits)

    trainer.hp_search_backend, trainer.hp_space = HPSearchBackend.OPTUNA, lambda trial: trial.params
    trainer.hp_name = (lambda trial: f"try-{trial.number}") if named else None
    for number in range(2):
        trainer.train(trial=Trial(number=number, params={"learning_rate": 1e-2}))
        folder = tmp_path / f"{'try' if named else 'run'}-{number}"
        saved = [load_file(folder / name / "adapter_model.safetensors") for name in ("adapter_model", "checkpoint-2")]
        torch.testing.assert_close(*saved, rtol=0, atol=0)
    assert earlier == {path: path.read_bytes() for path in earlier}
    assert hub.repos["me/model"].commits == commits

    trainer.hp_search_backend = None
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-1"))
    assert hub.repos["me/model"].commits == [*commits, "Trained for 2 steps"]


def test_a_tokenizer_that_only_the_collator_has_is_saved_and_pushed(hub, tmp_path):
    trainer = stock_trainer("Trainer", tmp_path, [SavePeftModelCallback(), HubPushCallback("me/model")], lora=True)
    trainer.processing_class = trainer.callback_handler.processing_class = None
    trainer.train()
    for folder in (tmp_path / "adapter_model", hub.repos["me/model"].download(tmp_path / "download")):
        assert AutoTokenizer.from_pretrained(folder).get_vocab() == trainer.data_collator.tokenizer.get_vocab()


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(300, 8), torch.nn.Linear(8, 300)

    def forward(self, input_ids, labels, attention_mask):
        return {"loss": torch.nn.functional.cross_entropy(self.head(self.table(input_ids)).mT, labels)}


def test_a_plain_module_trains_or_is_refused_before_the_first_step(hub, tmp_path):
    inner = tiny_model()
    inner.model = get_peft_model(inner.model, lora())
    refused = [(NEFTuneCallback(), Plain()), (HubPushCallback("me/a"), Plain()), (HubPushCallback("me/a"), inner)]
    for callback, model in refused:
        trainer = stock_trainer("Trainer", tmp_path, [callback], model=model, **SAVING)
        with pytest.raises(UserError, match=type(callback).__name__):
            trainer.train()
        assert trainer.state.global_step == 0
    model = Plain()
    model.get_input_embeddings = lambda: model.table
    callbacks = [NEFTuneCallback(), MinLRCallback(), SavePeftModelCallback()]
    assert stock_trainer("Trainer", tmp_path, callbacks, model=model, **SAVING).train().global_step == 2


def test_an_adapter_on_a_plain_module_is_pushed(hub, tmp_path):
    def base():
        torch.manual_seed(0)
        return Plain()

    model = get_peft_model(base(), LoraConfig(target_modules=["head"]))
    stock_trainer("Trainer", tmp_path, [HubPushCallback("me/model")], model=model, **SAVING).train()
    loaded = PeftModel.from_pretrained(base(), hub.repos["me/model"].download(tmp_path / "download"))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_the_users_files_in_our_folders_stay_and_are_not_sent(hub, tmp_path):
    names = ["notes.txt", "README.md", "trainer_state.json"]
    folders = ("hub_upload", "adapter_model")
    files = [tmp_path / folder / name for folder in folders for name in names]
    for file in [*files, *(tmp_path / folder / "tokenizer.model" for folder in folders)]:
        file.parent.mkdir(exist_ok=True)
        file.write_text("my own")
    callbacks = [SavePeftModelCallback(), HubPushCallback("me/model", max_retries=0)]
    trainer = stock_trainer("Trainer", tmp_path, callbacks, lora=True, **SAVING)
    trainer.train()
    assert {path.name for path in (tmp_path / "hub_upload").iterdir()} == set(names)
    hub.fail("commit", 500, times=2)
    with pytest.raises(RunError, match="hf-ext push"):
        trainer.train()
    push(tmp_path / "hub_upload", "me/model")
    files += [tmp_path / f"{folder}-kept/tokenizer.model" for folder in folders]  # A loader would have read these.
    assert all(file.read_text() == "my own" for file in files)
    assert b"my own" not in hub.repos["me/model"].files.values()


def test_an_interrupted_runs_upload_does_not_land_on_the_next_runs_model(hub, tmp_path):
    waiting, go_on, commit = threading.Event(), threading.Event(), hub.commit

    def slow_first_commit(*request):
        if not waiting.is_set():
            waiting.set()
            go_on.wait(30)
        return commit(*request)

    def interrupt(**_):
        waiting.wait(30)
        raise KeyboardInterrupt

    hub.commit = slow_first_commit
    with pytest.raises(KeyboardInterrupt):
        stock_trainer("Trainer", tmp_path, [HubPushCallback("me/model"), At(on_save=interrupt)], **SAVING).train()
    callbacks = [At(on_train_end=lambda **_: threading.Timer(0.5, go_on.set).start()), HubPushCallback("me/model")]
    trainer = stock_trainer("Trainer", tmp_path, callbacks, **SAVING)
    trainer.train()
    assert hub.repos["me/model"].commits == ["Checkpoint at step 1", "Trained for 2 steps"]
    torch.testing.assert_close(load(hub.repos["me/model"].files["model.safetensors"]), trainer.model.state_dict())
