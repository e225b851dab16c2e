"""Folders that release 646ff43 wrote open with each command, and resume to the update that it would have made."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from hf_ext.cli import main
from tests.hub import hub
from tests.runner.forked import read, run, snapshot, weights

__all__ = ["hub"]

STORED = Path(__file__).with_name("stored")
FINISHED, INTERRUPTED = (
    sorted(path.name for path in STORED.glob(f"{state}/*")) for state in ("finished", "interrupted")
)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))


@pytest.mark.parametrize("name", INTERRUPTED)
def test_interrupted_run_resumes_to_the_same_update(name):
    folder = f"interrupted/{name}"
    start, expected = weights(f"{folder}/checkpoint-3"), weights(f"expected/{name}")
    output = run({"output_dir": folder}, recipe=f"recipes/interrupted_{name}.json").ok().output
    assert f"resuming from {folder}/checkpoint-3" in output
    found = weights(f"{folder}/final")
    assert found.keys() == expected.keys()
    update = torch.cat([(expected[key] - start[key]).flatten() for key in expected])
    error = torch.cat([(found[key] - expected[key]).flatten() for key in expected])
    assert error.norm() < 1e-3 * update.norm()
    assert main(["chat", folder, "--prompt", "red cat", "--max_new_tokens", "2"]) == 0


@pytest.mark.parametrize("name", FINISHED)
def test_finished_run_opens_with_each_command(name, hub, capsys, tmp_path):
    folder = Path("finished", name)
    trained, metrics = weights(folder / "final"), read(folder / "metrics.json")
    assert "already trained" in run({"output_dir": folder}, recipe=f"recipes/finished_{name}.json").ok().output

    assert main(["eval", str(folder), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)["held out"]
    assert scores["base"]["loss"] == pytest.approx(metrics["initial_eval_loss"], rel=1e-4)
    assert scores["trained"]["loss"] == pytest.approx(metrics["eval_loss"], rel=1e-4)
    assert main(["chat", str(folder), "--prompt", "red cat", "--max_new_tokens", "2"]) == 0
    assert main(["report", str(folder)]) == 0
    assert f"{metrics['eval_loss']:.3f}" in (folder / "report.html").read_text()

    assert main(["push", str(folder), "--hub_model_id", "me/old"]) == 0
    torch.testing.assert_close(weights(hub.repos["me/old"].download(tmp_path / "pushed")), trained, rtol=0, atol=0)
    if name != "full":
        assert main(["merge", str(folder)]) == 0
        assert read(folder / "metrics.json")["merged_eval_loss"] == pytest.approx(metrics["eval_loss"], abs=0.01)
        AutoModelForCausalLM.from_pretrained(folder / "merged")
    (AutoModelForCausalLM if name == "full" else AutoPeftModelForCausalLM).from_pretrained(folder / "final")
    torch.testing.assert_close(weights(folder / "final"), trained, rtol=0, atol=0)
    assert not list(folder.glob("*kept*"))


def test_overwriting_knows_the_old_files_by_their_names():
    folder = Path("finished/lora")
    old_id, merged = read(folder / "run.json")["run_id"], snapshot(folder / "merged")
    (folder / "final/notes.txt").write_text("mine")
    settings = {"output_dir": folder, "overwrite_output_dir": True, "merge": False, "max_steps": 2}
    run(settings, recipe="recipes/finished_lora.json").ok()
    assert snapshot(folder / f"final-kept-{old_id}") == {"notes.txt": b"mine"}
    assert merged.items() <= snapshot(folder / f"merged-kept-{old_id}").items()
    assert [path.name for path in folder.glob("checkpoint-*")] == ["checkpoint-2"]
    assert not (folder / "merged").exists()
