"""A run belongs to the weights that it started from, whatever their name comes to mean later."""

import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from hf_ext.cli import main
from hf_ext.model import identity
from hf_ext.outputs.trained import load_trained
from hf_ext.recipe import ModelArguments
from tests.runner.faults import Signal
from tests.runner.forked import assert_same_weights, read, run, snapshot, weights

FIRST, SECOND = "1" * 40, "2" * 40
OFFLINE = {"HF_ENDPOINT": "http://127.0.0.1:9", "HF_HUB_OFFLINE": "1"}


def retrain(folder, part="layers.1.self_attn.v_proj"):
    (file,) = folder.glob("*.safetensors")
    tensors = {name: t * 1.5 if part in name else t.clone() for name, t in load_file(file).items()}
    file.unlink()
    save_file(tensors, file, metadata={"format": "pt"})


def test_a_run_does_not_go_on_from_a_base_that_was_overwritten(base, model_dir, tmp_path):
    local, out = shutil.copytree(model_dir, tmp_path / "base"), tmp_path / "out"
    settings = base | {"model_name_or_path": local, "output_dir": out}
    assert run(settings, Signal(step=2)).status == 143
    before = snapshot(out)
    retrain(local)
    result = run(settings)
    assert result.status == 2 and f"the weights in {local} have changed" in result.output
    assert snapshot(out) == before
    shutil.copytree(model_dir, local, dirs_exist_ok=True)
    (local / "README.md").write_text("Only the weights count.")
    assert "resuming from" in run(settings).ok().output


@pytest.mark.parametrize("command", [["merge"], ["eval"], ["chat", "--prompt", "cat"]], ids=lambda words: words[0])
def test_an_adapter_is_not_put_on_a_base_that_was_overwritten(command, model_dir, finished, tmp_path, capsys):
    local = shutil.copytree(model_dir, tmp_path / "base")
    recipe = finished / "recipe.json"
    recipe.write_text(recipe.read_text().replace(str(model_dir), str(local)))
    load_trained(finished)  # The same weights in another place are the same base.
    retrain(local)
    assert main([*command, str(finished)]) == 2
    assert f"The weights in {local} are not those" in capsys.readouterr().err
    assert not (finished / "merged").exists()


def test_a_retrained_first_stage_gives_the_second_a_new_folder(base, finished, tmp_path):
    settings = base | {"adapter_name_or_path": finished / "final", "lora_dropout": None, "max_steps": 1}
    run(settings, cwd=tmp_path).ok()
    assert "already trained" in run(settings, cwd=tmp_path).ok().output
    retrain(finished / "final")
    assert "outputs/run-2" in run(settings, cwd=tmp_path).ok().output


def test_a_hub_base_stays_at_the_commit_of_the_first_launch(base, straight, model_dir, tmp_path, monkeypatch):
    repo, out = tmp_path / "cache" / "models--me--tiny", tmp_path / "out"

    def publish(commit):
        (repo / "refs").mkdir(parents=True, exist_ok=True)
        (repo / "refs" / "main").write_text(commit)
        return shutil.copytree(model_dir, repo / "snapshots" / commit)

    settings = base | {"model_name_or_path": "me/tiny", "cache_dir": repo.parent, "output_dir": out}
    publish(FIRST)
    assert run(settings, Signal(step=4), env=OFFLINE).status == 143
    retrain(publish(SECOND))
    assert "resuming from" in run(settings, env=OFFLINE).ok().output
    assert_same_weights(out / "final", straight / "final")
    assert read(out / "final" / "adapter_config.json")["revision"] == FIRST

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    layer = load_trained(out)[0].get_base_model().model.layers[1].self_attn.v_proj.base_layer
    assert torch.equal(layer.weight.cpu(), weights(model_dir)["model.layers.1.self_attn.v_proj.weight"])

    run(settings | {"output_dir": tmp_path / "new", "max_steps": 1}, env=OFFLINE).ok()
    assert read(tmp_path / "new" / "run.json")["base_commit"] == SECOND


@pytest.mark.parametrize("seed", range(4))
def test_a_change_to_a_hundredth_of_a_large_model_shows(seed, tmp_path):
    generator, model = torch.Generator().manual_seed(seed), ModelArguments(model_name_or_path=str(tmp_path))
    shards = torch.zeros(4, 2**23, dtype=torch.uint8)

    def fingerprint():
        for number, shard in enumerate(shards):
            (tmp_path / f"model-{number}-of-4.safetensors").write_bytes(shard.numpy().tobytes())
        return identity.local_weights(model)

    before, length = fingerprint(), shards.numel() // 100
    shards.view(-1).narrow(0, int(torch.randint(99 * length, (), generator=generator)), length).fill_(1)
    assert fingerprint() != before
