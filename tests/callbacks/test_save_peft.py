import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from hf_ext.callbacks import SavePeftModelCallback
from hf_ext.outputs.checkpoints import Checkpoint
from hf_ext.system.errors import UserError
from tests.callbacks.stock import TRAINERS, At, stock_trainer

SAVING = {"save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-2}


def assert_holds_adapter(folder, model):
    assert (folder / "adapter_config.json").exists()
    saved = load_file(folder / "adapter_model.safetensors")
    torch.testing.assert_close(saved, get_peft_model_state_dict(model), atol=0, rtol=0)


@pytest.mark.parametrize("kind", TRAINERS)
def test_the_adapter_is_in_each_checkpoint_and_saved_at_the_end(tmp_path, kind):
    steps = []

    def check(model, state, **_):
        assert_holds_adapter(tmp_path / f"checkpoint-{state.global_step}", model)
        steps.append(state.global_step)

    trainer = stock_trainer(kind, tmp_path, [SavePeftModelCallback(), At(on_save=check)], lora=True, **SAVING)
    trainer.train()
    assert steps == [2, 4]
    assert_holds_adapter(tmp_path / "adapter_model", trainer.model)


@pytest.mark.parametrize("fault", ["absent", "empty tensors"])
def test_an_adapter_that_trainer_saved_badly_is_written_again(tmp_path, fault):
    checkpoint = Checkpoint(tmp_path / "checkpoint-2")

    def spoil(**_):
        file = checkpoint.path / "adapter_model.safetensors"
        file.unlink() if fault == "absent" else save_file({name: torch.empty(0) for name in load_file(file)}, file)
        checkpoint.seal("run")

    callbacks = [At(on_save=spoil), SavePeftModelCallback(save_at_end=False)]
    trainer = stock_trainer("Trainer", tmp_path, callbacks, lora=True, max_steps=2, **SAVING)
    trainer.train()
    assert_holds_adapter(checkpoint.path, trainer.model)
    assert checkpoint.damage() is None
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]


def test_a_weight_that_the_adapter_would_lose_is_refused_before_the_first_step(tmp_path):
    trainer = stock_trainer("Trainer", tmp_path, [SavePeftModelCallback()], lora=True)
    trainer.model.get_output_embeddings().requires_grad_()
    with pytest.raises(UserError, match="modules_to_save"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_model_without_an_adapter_trains_and_one_line_says_so(tmp_path, capsys):
    stock_trainer("Trainer", tmp_path, [SavePeftModelCallback()], max_steps=2, **SAVING).train()
    assert "no PEFT adapter" in capsys.readouterr().err
    assert not (tmp_path / "adapter_model").exists()
