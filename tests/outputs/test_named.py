"""`--output` and `--dump` replace the file that they name, unless it is an input or a folder."""

import json
import os
import shutil
from pathlib import Path

import pytest

from hf_ext.cli import main
from tests.commands.runs import learned
from tests.runner.forked import snapshot

__all__ = ["learned"]


@pytest.fixture(autouse=True)
def project(learned, model_dir, chat_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        shutil.copytree(learned, f"outputs/{name}")
    shutil.copytree(model_dir, "model")
    os.mkdir("data")
    shutil.copy(chat_file, "data/chats.jsonl")
    Path("parent.json").write_text(json.dumps({"extends": "sft_lora", "model_name_or_path": "model"}))
    Path("my.json").write_text(json.dumps({"extends": "parent.json", "dataset": "data/chats.jsonl"}))
    os.symlink("data/chats.jsonl", "soft.jsonl")
    os.link("data/chats.jsonl", "hard.jsonl")
    os.symlink("outputs", "linked")


@pytest.mark.parametrize("folder", ["outputs/", "outputs", "linked", ".", "outputs/b/final", "new/"])
@pytest.mark.parametrize(("runs", "page"), [("a", "report.html"), ("ab", "comparison.html")])
def test_the_page_goes_inside_a_folder_that_output_names(folder, runs, page):
    before = snapshot(".")
    for _ in range(2):
        assert main(["report", *(f"outputs/{name}" for name in runs), "--output", folder]) == 0
    assert "</html>" in Path(folder, page).read_text()
    assert before.items() < snapshot(".").items()


def test_a_named_file_is_replaced_and_a_link_to_it_stays():
    Path("mine.html").write_text("mine")
    os.symlink("mine.html", "link.html")
    assert main(["report", "outputs/a", "--output", "link.html"]) == 0
    assert Path("link.html").is_symlink() and "</html>" in Path("mine.html").read_text()
    assert main(["check", "my.json", "--dump", "mine.html"]) == 0
    assert len(Path("mine.html").read_text().splitlines()) == 46


@pytest.mark.parametrize(
    ("runs", "page"), [(["outputs/a"], "outputs/a/report.html"), (["outputs/a", "outputs/b"], "comparison.html")]
)
def test_a_page_that_no_flag_names_is_replaced_only_while_it_is_ours(runs, page, capsys):
    assert main(["report", *runs]) == main(["report", *runs]) == 0
    edited = Path(page).read_text().replace("<body>", "<body>My notes")
    Path(page).write_text(edited)
    assert main(["report", *runs]) == 2
    assert "--output" in capsys.readouterr().err
    assert Path(page).read_text() == edited


@pytest.mark.parametrize("name", ["a/run.json", "a/metrics.json", "b/final/adapter_model.safetensors"])
def test_a_page_does_not_replace_a_runs_records_or_model(name):
    before = snapshot(".")
    assert main(["report", "outputs/a", "--output", f"linked/{name}"]) == 2
    assert snapshot(".") == before


@pytest.mark.parametrize(
    ("dump", "flags"),
    [
        *((name, []) for name in ("data/chats.jsonl", "soft.jsonl", "hard.jsonl", "absent/../data/chats.jsonl")),
        *((name, []) for name in ("my.json", "parent.json", "model/config.json", "data", "linked")),
        ("data/chats.jsonl", ["--dataset", "soft.jsonl"]),
        ("data/chats.jsonl", ["--dataset", "data/*.jsonl"]),
        ("data/new.jsonl", ["--dataset", "data"]),
        ("data/new.jsonl", ["--dataset", "data/*.jsonl"]),
        ("data/chats.jsonl", ["--dataset", "samples/support_chats.jsonl", "--eval_dataset", "data"]),
    ],
)
def test_dump_refuses_an_input_or_a_folder(dump, flags, capsys):
    before = snapshot(".")
    assert main(["check", "my.json", *flags, "--dump", dump]) == 2
    assert f"--dump {dump}" in capsys.readouterr().err
    assert snapshot(".") == before


def test_dump_writes_to_a_device():
    assert main(["check", "my.json", "--dump", os.devnull]) == 0
    assert Path(os.devnull).is_char_device()
