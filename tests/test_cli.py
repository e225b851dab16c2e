import json
import shutil
import subprocess
import sys

import pytest

from hf_ext.cli import main
from hf_ext.recipe.catalog import RECIPES
from tests.commands.runs import learned
from tests.hub import hub
from tests.runner.forked import read

__all__ = ["hub", "learned"]


def test_import_help_recipes_and_report_load_no_heavy_library(learned, tmp_path):
    script = """
import contextlib, sys, hf_ext.cli
with contextlib.suppress(SystemExit):
    hf_ext.cli.main(["--help"])
assert hf_ext.cli.main(["recipes"]) == 0
assert not {"numpy", "pydantic", "yaml", "rich", "jinja2"} & set(sys.modules)
assert hf_ext.cli.main(["report", sys.argv[1], "--output", sys.argv[2]]) == 0
assert not {"torch", "transformers", "datasets"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, learned, tmp_path / "page.html"], check=True)


def test_recipes_lists_every_bundled_recipe_within_80_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert main(["recipes"]) == 0
    lines = capsys.readouterr().out.splitlines()
    names = {path.stem for path in RECIPES.glob("*.json")} - {"recipe.schema"}
    assert {line.split()[0] for line in lines if not line.startswith(" ")} == names
    assert max(map(len, lines)) <= 80


def test_recipes_prints_one_as_json(capsys):
    assert main(["recipes", "sft_qlora"]) == 0
    assert json.loads(capsys.readouterr().out) == read(RECIPES / "sft_qlora.json")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["recipes", "sft_qlor"], 'Did you mean "sft_qlora"'),
        (["check", "sft_qlora", "--learning_rat", "1"], 'Did you mean "learning_rate"'),
        (["chat", "nowhere", "--promt", "hi"], "does not take --promt"),
        *(([command, "nowhere"], "nowhere has no") for command in ("chat", "eval", "report", "merge", "push")),
    ],
)
def test_a_mistake_gives_one_message_and_status_2(argv, message, capsys):
    assert main(argv) == 2
    assert message in capsys.readouterr().err


def test_merge_and_push_take_a_finished_run_to_the_hub(learned, hub, tmp_path, capsys):
    run = shutil.copytree(learned, tmp_path / "run")
    assert main(["merge", str(run)]) == 0
    assert capsys.readouterr().out == f"{run / 'merged'}\n"
    assert main(["push", str(run), "--hub_model_id", "me/adapter", "--hub_merged_model_id", "me/merged"]) == 0
    assert "adapter_model.safetensors" in hub.repos["me/adapter"].files
    assert "config.json" in hub.repos["me/merged"].files
    assert hub.repos["me/merged"].private
    assert main(["push", str(run), "--hub_model_id", "me/open", "--hub_private_repo", "false"]) == 0
    assert not hub.repos["me/open"].private
