import subprocess
import sys

import pytest
import torch
from safetensors.torch import load, load_file

from hf_ext.callbacks import HubPushCallback, MinLRCallback, NEFTuneCallback, SavePeftModelCallback
from tests.callbacks.stock import TRAINERS, stock_trainer


@pytest.mark.parametrize("kind", TRAINERS)
def test_a_resumed_run_with_all_callbacks_matches_the_straight_run(hub, tmp_path, kind):
    def train(name, **resume):
        callbacks = [NEFTuneCallback(), MinLRCallback(6e-3), SavePeftModelCallback(), HubPushCallback(f"me/{name}")]
        settings = {"save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-2}
        trainer = stock_trainer(kind, tmp_path / name, callbacks, lora=True, **settings)
        trainer.train(**resume)
        return [row["learning_rate"] for row in trainer.state.log_history if "learning_rate" in row]

    rates = train("straight")
    assert train("resumed", resume_from_checkpoint=str(tmp_path / "straight" / "checkpoint-2")) == rates
    assert rates == pytest.approx([1e-2, 7.5e-3, 6e-3, 6e-3])
    straight = load_file(tmp_path / "straight" / "adapter_model" / "adapter_model.safetensors")
    torch.testing.assert_close(
        load(hub.repos["me/resumed"].files["adapter_model.safetensors"]), straight, atol=0, rtol=0
    )


def test_importing_the_callbacks_loads_no_optional_library():
    code = "import sys, hf_ext.callbacks; print(*{'trl', 'deepspeed', 'bitsandbytes'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip() == ""
