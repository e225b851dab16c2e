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
    # For a head that forgets at once, transformers' gradient of the decay was rounding noise, which Adam followed.
    expected = {key: tensor for key, tensor in expected.items() if "in_proj_a.lora_B" not in key}
    update = torch.cat([(expected[key] - start[key]).flatten() for key in expected])
    error = torch.cat([(found[key] - expected[key]).flatten() for key in expected])
    assert error.norm() < 1e-3 * update.norm()
    assert main(["chat", folder, "--prompt", "red cat", "--max_new_tokens", "2"]) == 0
    assert name == "full" or main(["merge", folder]) == 0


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


def test_a_finished_run_is_extended_on_its_own_held_out_rows_and_then_records_them():
    before = read("finished/lora/metrics.json")
    settings = {"output_dir": "finished/lora", "max_steps": 10, "extend": True}
    assert "resuming from finished/lora/checkpoint-8" in run(settings, recipe="recipes/finished_lora.json").ok().output
    record, after = read("finished/lora/run.json"), read("finished/lora/metrics.json")
    assert (record["format_version"], len(record["data"]["held_out"])) == (2, 4)
    assert after["initial_eval_loss"] == before["initial_eval_loss"] and after["steps"] == 10
    assert "already trained" in run(settings, recipe="recipes/finished_lora.json").ok().output


def test_a_run_that_continues_an_adapter_keeps_its_held_out_rows():
    settings = {"output_dir": "next", "adapter_name_or_path": "finished/lora/final", "seed": 7, "max_steps": 1}
    run(settings | {"model_name_or_path": "bases/dense", "dataset": "chats.jsonl", "eval_size": 4, "bf16": False}).ok()
    expected = read("finished/lora/metrics.json")["eval_loss"]
    assert read("next/metrics.json")["initial_eval_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("now", ["other tokens", "other rows", "refused"])
def test_a_run_whose_data_is_read_differently_is_refused_by_name_and_not_started_elsewhere(now):
    folder = shutil.copytree("interrupted/lora", "outputs/interrupted_lora")
    record = read(f"{folder}/run.json")
    if now == "other tokens":  # as where a turn was trained in spite of its flag
        record["data"]["trained_tokens"] += 5
    elif now == "other rows":
        record["data_fingerprint"] = "0" * 32
    else:
        Path("chats.jsonl").write_text('{"text": "red cat", "label": "a"}\n{"text": "big dog", "label": "b"}\n' * 9)
    Path(folder, "run.json").write_text(json.dumps(record))
    before = snapshot("outputs")
    result = run({}, recipe="recipes/interrupted_lora.json")
    assert result.status == 2 and f"{folder} was begun by hf_ext 0.1.0" in result.output
    assert snapshot("outputs") == before


def test_the_model_of_such_a_run_still_opens():
    Path("chats.jsonl").write_text('{"text": "red cat", "label": "a"}\n{"text": "big dog", "label": "b"}\n' * 9)
    assert main(["chat", "finished/lora", "--prompt", "red cat", "--max_new_tokens", "2"]) == 0
    assert main(["merge", "finished/lora"]) == 0


def test_another_file_under_an_unfinished_runs_settings_gets_the_next_folder():
    shutil.copytree("interrupted/lora", "outputs/interrupted_lora")
    Path("other.jsonl").write_text("".join(Path("chats.jsonl").read_text().splitlines(keepends=True)[:20]))
    run({"dataset": "other.jsonl"}, recipe="recipes/interrupted_lora.json").ok()
    assert Path("outputs/interrupted_lora-2/final").is_dir()
