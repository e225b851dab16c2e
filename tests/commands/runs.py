"""Real runs of tiny models, in this process, for the commands and the report to look at."""

import json

import pytest

from hf_ext.cli import main
from tests.runner.forked import flags

ANSWERS = {"red cat": "sleeps near the river", "blue dog": "runs", "the green bird": "sings near the hill"}


def train(folder, **settings):
    assert main(["run", *flags({"output_dir": folder, "bf16": False, "use_cpu": True, **settings})]) == 0
    return folder


def write_chats(path, pairs):
    rows = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in pairs]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


_learned = []


@pytest.fixture(scope="session")
def learned(model_dir, tmp_path_factory):
    """A LoRA run that has learned ANSWERS by heart from a spreadsheet, and is evaluated on them. Read-only."""
    if not _learned:  # pytest makes an imported fixture once for each importer
        folder = tmp_path_factory.mktemp("learned")
        sheet = folder / "faq.csv"
        sheet.write_text("Question,Answer\r\n" + "".join(f"{q},{a}\r\n" for q, a in ANSWERS.items()), "utf-8-sig")
        settings = {"dataset": sheet, "eval_dataset": sheet, "max_steps": 60, "learning_rate": 1e-2, "logging_steps": 5}
        _learned.append(train(folder / "run", model_name_or_path=model_dir, eval_steps=20, **settings))
    return _learned[0]
