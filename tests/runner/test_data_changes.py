"""Runs whose data is broken, mended, edited or lies beside their own output."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from hf_ext.data import encode, stream
from hf_ext.outputs.folder import OutputFolder
from hf_ext.recipe.load import load_recipe
from hf_ext.runner.inputs import prepare
from hf_ext.runner.replay import changed_stream
from tests.data.rows import pairs
from tests.runner.faults import Poison, Signal
from tests.runner.forked import assert_same_weights, checkpoints, flags, read, run, snapshot

LINES = [json.dumps(row) + "\n" for row in pairs(200)]


def short_reach(put=setattr):
    """A stream reads so little ahead that a few steps get past it."""
    put(sys.modules["hf_ext.data.prepare"], "STREAM_HEAD", 8)
    put(stream, "SHUFFLE_BUFFER", 8)
    put(encode, "CHUNK_ROWS", 4)


def write(path, changes=(), lines=LINES):
    path.write_text("".join(dict(changes).get(number, line) for number, line in enumerate(lines)))
    return path


@pytest.fixture(scope="module")
def streamed(base):
    return base | {"streaming": True, "eval_size": 2, "train_sampling_strategy": "random", "max_steps": 8}


@pytest.fixture(scope="module")
def straight_stream(streamed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stream")
    run(streamed | {"dataset": write(folder / "rows.jsonl"), "output_dir": folder / "out"}, short_reach).ok()
    return folder / "out"


def test_a_stream_saves_at_a_broken_line_and_resumes_once_mended_and_moved(streamed, straight_stream, tmp_path):
    out, rows = tmp_path / "out", write(tmp_path / "rows.jsonl", {42: "{broken\n"})
    settings = streamed | {"dataset": rows, "output_dir": out, "save_steps": 100}
    result = run(settings, short_reach)
    assert result.status == 2 and "rows.jsonl line 43" in result.output and "Saved step 5" in result.output
    assert checkpoints(out) == [5]
    rows.unlink()
    moved = write(tmp_path / "mended.jsonl", lines=LINES + LINES[-3:])
    assert "resuming from" in run(settings | {"dataset": moved}, short_reach).ok().output
    assert_same_weights(out / "final", straight_stream / "final")


def test_a_broken_line_saves_nothing_into_a_run_that_is_yet_to_be_overwritten(streamed, finished, tmp_path):
    rows, before = write(tmp_path / "rows.jsonl", {24: "{broken\n"}), checkpoints(finished)
    settings = streamed | {"dataset": rows, "output_dir": finished, "overwrite_output_dir": True}
    result = run(settings, short_reach, Poison(step=1, last=8))
    assert result.status == 2 and "Step 1 was skipped" in result.output and "line 25" in result.output
    assert checkpoints(finished) == before


def test_all_ranks_save_at_a_broken_line(streamed, tmp_path):
    rows = write(tmp_path / "rows.jsonl", {46: "{broken\n"})
    result = run(streamed | {"dataset": rows, "output_dir": tmp_path, "save_steps": 100}, short_reach, ranks=2)
    assert result.statuses[0] == 2 and "Saved step 5" in result.output
    assert (tmp_path / "checkpoint-5" / "rng_state_1.pth").exists()


def test_an_edit_of_a_trained_row_deep_in_a_large_file_is_refused_by_name(streamed, tmp_path):
    """The file's size and both of its ends stay as they were."""
    lines = [json.dumps(row | {"unused": "x" * 60_000}) + "\n" for row in pairs(60)]
    out, rows = tmp_path / "out", write(tmp_path / "rows.jsonl", lines=lines)
    settings = streamed | {"dataset": rows, "output_dir": out, "train_sampling_strategy": "sequential"}
    assert run(settings, short_reach, Signal(step=5)).status == 143
    before = snapshot(out / "checkpoint-5")
    write(rows, {25: lines[25].replace("q25", "z25")}, lines)
    result = run(settings, short_reach)
    assert result.status == 2 and f"the data has changed ({rows})" in result.output
    assert checkpoints(out) == [3, 5] and snapshot(out / "checkpoint-5") == before
    write(rows, lines=lines)
    assert "resuming from" in run(settings, short_reach).ok().output


@pytest.mark.parametrize("where", ["", "checkpoint-8"])
@pytest.mark.parametrize(
    ("changes", "same"), [({}, True), ({150: LINES[0]}, True), ({20: LINES[150]}, False), ({20: "{broken\n"}, False)]
)
def test_a_finished_stream_is_known_by_what_it_trained(
    streamed, straight_stream, where, changes, same, tmp_path, monkeypatch
):
    short_reach(monkeypatch.setattr)
    recipe = load_recipe(flags(streamed | {"dataset": write(tmp_path / "rows.jsonl", changes)}))
    earlier = OutputFolder(straight_stream / where)
    data = prepare(recipe, None)[1]
    assert data.summary.stream_head == earlier.read_run().data["stream_head"]
    assert (changed_stream(earlier, data.train, recipe.data_seed) == []) == same


@pytest.mark.parametrize(("dataset", "output_dir"), [(".", None), (".", "."), ("**/*.json*", "a/b")])
def test_a_run_beside_its_data_resumes_and_reads_only_the_users_files(base, straight, dataset, output_dir, tmp_path):
    for name in ("rows.jsonl", "runs/more.jsonl", "wandb/most.jsonl", "a/b/metrics.jsonl", "other/final/samples.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write(tmp_path / name, lines=LINES[:10])
    settings = base | {"dataset": dataset, "output_dir": output_dir, "cache_dir": ".", "max_steps": 2, "eval_size": 0}
    assert run(settings, Signal(step=1), cwd=tmp_path).status == 143
    earlier = shutil.copytree(straight, tmp_path / "earlier")
    for name in (
        "final-kept-0123abcd",
        "merged",
        "hub_upload",
        "wandb/run-20260101_000000-x",
        "../models--a--b/snapshots/c",
    ):
        shutil.copytree(straight / "final", earlier / name)
    shutil.copytree(straight / "checkpoint-12", tmp_path / "saved")
    shutil.copytree(straight / "final", tmp_path / "best")
    assert "resuming from" in run(settings, cwd=tmp_path).ok().output
    assert read(tmp_path / (output_dir or "outputs/run") / "run.json")["data"]["sources"][0]["rows"] == 50


def test_a_file_whose_name_is_latin_1_trains_and_resumes(base, chat_file, tmp_path):
    odd = write(Path(os.fsdecode(os.fsencode(tmp_path) + b"/caf\xe9.jsonl")), {3: '{"question": "", "answer": "a"}\n'})
    settings = base | {"dataset": [str(odd), str(chat_file)], "output_dir": tmp_path / "out", "max_steps": 2}
    assert run(settings, Signal(step=1)).status == 143
    output = run(settings).ok().output
    assert "resuming from" in output and "Could not" not in output
    assert "eval_caf\\xe9.jsonl_loss" in read(tmp_path / "out" / "metrics.json")


def test_other_data_under_the_same_steered_settings_gets_a_folder_of_its_own(model_dir, tmp_path):
    settings = {"model_name_or_path": model_dir, "eval_size": 4, "max_steps": 2, "early_stopping_patience": 2}
    for tag in "ab":
        (tmp_path / f"{tag}.csv").write_text("question,answer\n" + "".join(f"{tag} {i},{i}\n" for i in range(20)))
        run(settings | {"dataset": f"{tag}.csv", "bf16": False}, cwd=tmp_path).ok()
    assert len(list(tmp_path.glob("outputs/*/final"))) == 2
