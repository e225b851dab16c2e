"""Chat, predictions and the card's example all give the model the token ids of its trained prompt."""

import io
import json
import re

import pytest
from markdown_it import MarkdownIt
from transformers import GenerationMixin

from hf_ext.answers.generate import Answer
from hf_ext.answers.predict import predict
from hf_ext.cli import main
from hf_ext.export.merge import merge
from hf_ext.export.parcel import pack
from hf_ext.export.repo import Repo
from tests.commands.runs import train
from tests.export.finished import finished_run
from tests.hub import hub
from tests.tiny import CHATML

__all__ = ["hub"]

# It tries to end a Python string and the card's code block.
SYSTEM = "Sort it.'\"\n```\n<script>{x}</script> \\ \u2028é"
SWITCHED = "{% if mood is defined %}{{ mood }}{% endif %}" + CHATML
ROW = {"title": "red cat", "body": "runs near the river", "label": "hill"}
CASES = {
    "one field": ({"prompt_template": "Sort {{this}}:\n{title}!", "answer_template": "{label}"}, ["title"]),
    "two fields": ({"prompt_template": "{title} / {body}", "answer_template": "{label}"}, ["title", "body"]),
    "columns": ({"columns": {"prompt": ["title", "body"], "completion": "label"}}, ["title", "body"]),
    "no field": ({"columns": {"prompt": "title", "completion": "label"}}, ["title"]),
}


@pytest.fixture
def asked(monkeypatch):
    """The token ids that reach our generator, or transformers' own in the card's example."""
    seen, generate = [], GenerationMixin.generate

    def spy(model, **options):
        seen.extend(options["input_ids"].tolist())
        return generate(model, **options | {"max_new_tokens": 1})

    def ours(model, prompts, *_, **__):
        seen.extend(prompts)
        return [Answer([], cut=False)] * len(prompts)

    monkeypatch.setattr(GenerationMixin, "generate", spy)
    monkeypatch.setattr("hf_ext.answers.predict.generate", ours)
    monkeypatch.setattr("hf_ext.commands.chat.generate", ours)
    return seen


@pytest.fixture
def trained(tmp_path, model_dir):
    """A run on one row, and the ids that come before that row's answer in training."""

    def trained(row, **keys):
        (tmp_path / "rows.jsonl").write_text(json.dumps(row) + "\n")
        (tmp_path / "chat.jinja").write_text(SWITCHED)
        keys = {"chat_template": str(tmp_path / "chat.jinja"), "chat_template_kwargs": {"mood": "blue"}} | keys
        run, _, _ = finished_run(tmp_path / "run", model_dir, tmp_path / "rows.jsonl", **keys)
        assert main(["check", str(run.recipe), "--dump", str(tmp_path / "ids")]) == 0
        example = json.loads((tmp_path / "ids").read_text())
        return run, example["input_ids"][: next(n for n, label in enumerate(example["labels"]) if label != -100)]

    return trained


def run_example(folder, values, monkeypatch):
    blocks = [token for token in MarkdownIt().parse((folder / "README.md").read_text()) if token.type == "fence"]
    assert [block.info for block in blocks] == ["python", "json"]
    given = iter(values)
    monkeypatch.chdir(folder)
    exec(re.sub(r"'\.\.\.'", lambda _: repr(next(given)), blocks[0].content), {})


@pytest.mark.parametrize(("keys", "fields"), CASES.values(), ids=CASES)
def test_every_way_of_asking_gives_the_trained_ids(keys, fields, trained, asked, monkeypatch):
    run, ids = trained(ROW, system_prompt=SYSTEM, **keys)
    values = {name: ROW[name] for name in fields}
    predict(run, [ROW, values], 1)
    assert main(["chat", str(run.path), "--prompt", json.dumps(values) if len(fields) > 1 else ROW["title"]]) == 0
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(values.values()) + "\n"))
    assert main(["chat", str(run.path)]) == 0
    run_example(run.final, values.values(), monkeypatch)
    assert asked == [ids] * 5


def test_a_nested_field_is_asked_for_by_its_name(trained, asked, monkeypatch):
    row = {"mail": {"lines": ["red cat", "dog"]}, "label": "hill"}
    run, ids = trained(row, prompt_template="Sort {mail.lines.0}", answer_template="{label}")
    predict(run, [row, "red cat"], 1)
    run_example(run.final, ["red cat"], monkeypatch)
    assert asked == [ids] * 3


@pytest.mark.parametrize("template", ["mistral_nemo", "gptoss"])
def test_earlier_tool_calls_and_their_reasoning_are_written_as_in_training(template, trained, asked):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": {}}}], "weight": 0}
    call |= {"reasoning_content": "runs"} if template == "gptoss" else {}
    earlier = [{"role": "user", "content": "cat"}, call, {"role": "tool", "tool_call_id": "1", "content": "red"}]
    row = {"messages": [*earlier, call | {"weight": 1}]}
    run, ids = trained(row, chat_template=template, max_length=600)
    predict(run, [row], 1)
    assert asked == [ids]


def test_the_system_prompt_of_the_rows_is_used_unasked_and_another_replaces_it(trained, asked):
    turns = {"system": "sings", "user": "red cat", "assistant": "runs"}
    run, ids = trained({"messages": [{"role": role, "content": text} for role, text in turns.items()]})
    predict(run, ["red cat", [{"role": "user", "content": "red cat"}]], 1)
    assert main(["chat", str(run.path), "--prompt", "red cat", "--system", "sleeps"]) == 0
    assert asked[:2] == [ids] * 2 and len(asked[2]) == len(ids) and asked[2] != ids


def test_chat_asks_each_filled_template_alone_and_names_the_fields_that_it_lacks(trained, asked, monkeypatch, capsys):
    run, ids = trained(ROW, **CASES["two fields"][0])
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{ROW['title']}\n{ROW['body']}\n" * 2))
    assert main(["chat", str(run.path)]) == 0 and asked == [ids] * 2
    assert main(["chat", str(run.path), "--prompt", "red cat"]) == 2
    assert """--prompt '{"title": "...", "body": "..."}'""" in capsys.readouterr().err


def test_a_row_is_read_with_the_template_of_its_own_source(tmp_path, model_dir, chat_file, asked):
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROW) + "\n")
    sources = [str(chat_file), {"path": str(tmp_path / "rows.jsonl"), **CASES["two fields"][0]}]
    run, _, tokenizer = finished_run(tmp_path / "run", model_dir, chat_file, dataset=sources)
    predict(run, [ROW], 1)
    assert "user\nred cat / runs near the river<|im_end|>" in tokenizer.decode(asked[0])


def test_the_prompt_is_saved_with_both_models_and_sent_with_them(trained):
    run, _ = trained(ROW, system_prompt=SYSTEM, **CASES["one field"][0])
    for folder in (run.final, merge(run)):
        saved = json.loads(pack(folder).files["prompting.json"].read_text())
        assert (saved["system_prompt"], saved["chat_template_kwargs"]) == (SYSTEM, {"mood": "blue"})
        assert saved["prompt_template"] == CASES["one field"][0]["prompt_template"]


def test_a_pushed_checkpoint_has_the_prompt_as_the_final_model_does(hub, tmp_path, model_dir, chat_file, monkeypatch):
    held, upload = [], Repo.upload

    def watched(*args):
        result = upload(*args)
        held.append(json.loads(hub.repos["me/model"].files["prompting.json"])["system_prompt"])
        return result

    monkeypatch.setattr(Repo, "upload", watched)
    pushing = {"push_to_hub": True, "hub_model_id": "me/model", "hub_strategy": "every_save", "save_steps": 2}
    train(tmp_path, model_name_or_path=model_dir, dataset=chat_file, system_prompt="sings", max_steps=2, **pushing)
    assert held == ["sings", "sings"]


def test_a_variable_in_a_sources_path_leaves_its_template_public(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", str(tmp_path))
    run, _ = trained(ROW, dataset={"path": "${DATA}/rows.jsonl", **CASES["two fields"][0]})
    saved = json.loads((run.final / "prompting.json").read_text())
    assert saved["prompt_template"] == "{title} / {body}" and "withheld" not in saved


def test_a_variables_value_reaches_the_model_and_none_of_its_files(trained, asked, tmp_path, monkeypatch):
    for name in "ABC":
        monkeypatch.setenv(name, f"hush{name}")
    source = {"path": str(tmp_path / "rows.jsonl"), "columns": {"prompt": ["${C}", "body"], "completion": "label"}}
    row = {"hushC": "red", "body": "cat", "label": "hill"}
    run, ids = trained(row, system_prompt="Be ${A}.", chat_template_kwargs={"mood": "${B}"}, dataset=source)
    predict(run, [row], 1)
    assert asked == [ids]
    for folder in (run.final, merge(run)):
        assert not [path.name for path in folder.iterdir() if b"hush" in path.read_bytes()]
        assert "`system_prompt` (`${A}`)" in (folder / "README.md").read_text()
