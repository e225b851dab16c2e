"""A run belongs to the weights that it started from, whatever their name comes to mean later."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file

from hf_ext.cli import main
from hf_ext.model import identity
from hf_ext.outputs.trained import load_trained
from hf_ext.recipe.catalog import DS_CONFIGS
from hf_ext.recipe.fields import ModelArguments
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


@pytest.mark.parametrize("key", ["model_name_or_path", "tokenizer_name_or_path"])
def test_the_pinned_commit_covers_the_tokenizer(key, base, straight, model_dir, tmp_path):
    repo = tmp_path / "cache" / "models--me--tiny"
    (repo / "refs").mkdir(parents=True)
    settings = base | {key: "me/tiny", "cache_dir": repo.parent}
    for commit, faults in ((FIRST, [Signal(step=4)]), (SECOND, [])):
        (repo / "refs" / "main").write_text(commit)
        template = shutil.copytree(model_dir, repo / "snapshots" / commit) / "chat_template.jinja"
        template.write_text(template.read_text() if commit == FIRST else f"Hello. {template.read_text()}")
        result = run(settings, *faults, env=OFFLINE, cwd=tmp_path)
    assert "resuming from outputs/run/checkpoint-4" in result.ok().output
    assert_same_weights(tmp_path / "outputs/run/final", straight / "final")
    assert "Hello" not in (tmp_path / "outputs/run/final/chat_template.jinja").read_text()


@pytest.fixture
def project(base, model_dir, chat_file, tmp_path):
    """A folder with its own base and data, and the settings that train them from inside it."""
    shutil.copytree(model_dir, tmp_path / "here/models/base")
    shutil.copy(chat_file, tmp_path / "here/chats.jsonl")
    return tmp_path / "here", base | {"model_name_or_path": "models/base", "dataset": "chats.jsonl"}


def test_a_project_that_was_moved_resumes_and_opens(project, straight, tmp_path, capsys):
    folder, settings = project
    assert run(settings, Signal(step=4), cwd=folder).status == 143
    folder = folder.rename(tmp_path / "there")
    assert "resuming from outputs/run/checkpoint-4" in run(settings, cwd=folder).ok().output
    assert_same_weights(folder / "outputs/run/final", straight / "final")

    out = folder.rename(tmp_path / "further") / "outputs/run"
    for command in (["merge"], ["eval"], ["chat", "--prompt", "cat", "--max_new_tokens", "2"]):
        assert main([*command, str(out)]) == 0, capsys.readouterr().err
    assert read(out / "metrics.json")["merged_eval_loss"] == pytest.approx(
        read(out / "metrics.json")["eval_loss"], 0.01
    )
    assert "already trained" in run(settings, cwd=tmp_path / "further").ok().output
    AutoPeftModelForCausalLM.from_pretrained(out / "final")


def test_a_flag_names_a_base_that_moved_alone(project, tmp_path, capsys):
    folder, settings = project
    run(settings | {"max_steps": 1}, cwd=folder).ok()
    moved, out = (folder / "models/base").rename(tmp_path / "renamed"), str(folder / "outputs/run")
    other = shutil.copytree(moved, tmp_path / "other")
    retrain(other)
    for command in (["eval"], ["chat", "--prompt", "cat", "--max_new_tokens", "2"], ["merge"]):
        assert main([*command, out]) == 2
        assert "--model_name_or_path" in capsys.readouterr().err
        for unlike in (str(other), "me/other"):
            assert main([*command, out, "--model_name_or_path", unlike]) == 2
        assert main([*command, out, "--model_name_or_path", str(moved)]) == 0, capsys.readouterr().err


def test_a_base_whose_config_changed_is_another_base_and_the_new_folder_is_explained(project):
    folder, settings = project
    assert run(settings, Signal(step=1), cwd=folder).status == 143
    config = folder / "models/base/config.json"
    config.write_text(json.dumps(read(config) | {"rms_norm_eps": 0.5}))
    output = run(settings, Signal(step=1), cwd=folder).output
    assert "rms_norm_eps was 1e-06 and is now 0.5), so this one goes to outputs/run-2" in output


def test_a_deepspeed_file_is_known_by_its_content(base, tmp_path):
    config = read(DS_CONFIGS / "zero2.json")
    schedule = {"type": "WarmupDecayLR", "params": dict.fromkeys(["warmup_max_lr", "total_num_steps"], "auto")}
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    first.write_text(json.dumps(config))
    second.write_text(json.dumps(config | {"scheduler": schedule}, indent=2))
    settings = base | {"output_dir": tmp_path / "out", "max_steps": 3, "lr_scheduler_type": "linear"}
    assert run(settings | {"deepspeed": first}, Signal(step=2), ranks=2).status == 143
    first.write_text(json.dumps(config | {"zero_optimization": {"stage": 3}}))
    result = run(settings | {"deepspeed": first}, ranks=2)
    assert result.statuses[0] == 2 and "stage was 2 and is now 3" in result.output
    assert "resuming from" in run(settings | {"deepspeed": second}, ranks=2).ok().output
