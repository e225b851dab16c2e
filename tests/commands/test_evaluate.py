import json
import math
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_ext.cli import main
from tests.commands.runs import train, write_chats
from tests.runner.forked import read


def scores(capsys, *argv):
    capsys.readouterr()
    assert main(["eval", *map(str, argv), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@torch.no_grad()
def by_hand(model, tokenizer, pairs):
    losses, hits = [], []
    for question, answer in pairs:
        prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
        wanted = torch.tensor(tokenizer.encode(f"{answer}<|im_end|>"))
        logits = model(input_ids=torch.tensor([prompt + wanted.tolist()])).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, wanted, reduction="none").tolist()
        hits += (logits.argmax(1) == wanted).tolist()
    loss, tokens = sum(losses) / len(losses), len(losses)
    return {
        "examples": len(pairs),
        "tokens": tokens,
        "loss": loss,
        "perplexity": math.exp(loss),
        "accuracy": sum(hits) / tokens,
    }


def test_each_source_gets_the_stock_models_loss_perplexity_and_accuracy(learned, model_dir, tmp_path, capsys):
    sources = {"a.jsonl": [("red cat", "sleeps near the hill"), ("dog", "runs")] * 12, "b.jsonl": [("hill", "the cat")]}
    found = scores(capsys, learned, "--dataset", *(write_chats(tmp_path / name, sources[name]) for name in sources))
    models = {
        "base": AutoModelForCausalLM.from_pretrained(model_dir),
        "trained": AutoPeftModelForCausalLM.from_pretrained(learned / "final"),
    }
    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    for name, pairs in sources.items():
        for which, model in models.items():
            del found[name][which]["score"]
            assert found[name][which] == pytest.approx(by_hand(model, tokenizer, pairs), rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"finetune_type": "qlora", "chat_template": "alpaca"},
        {"lora_bias": "all", "added_tokens": ["<new>"], "train_on": "all"},
        {"from_scratch": True, "seed": 7},
    ],
)
def test_eval_repeats_the_runs_losses_before_and_after(settings, model_dir, chat_file, tmp_path, capsys):
    held_out = write_chats(tmp_path / "held.jsonl", [("red <new>", "cat <new> runs"), ("bird", "sings")])
    data = {"dataset": chat_file, "eval_dataset": held_out, "max_steps": 2, "learning_rate": 1e-2}
    run = train(tmp_path / "run", model_name_or_path=model_dir, **data, **settings)
    metrics = read(run / "metrics.json")
    for argv in ([], ["--dataset", held_out]):
        [found] = scores(capsys, run, *argv).values()
        assert found["base"]["loss"] == pytest.approx(metrics["initial_eval_loss"], rel=1e-4)
        assert found["trained"]["loss"] == pytest.approx(metrics["eval_loss"], rel=1e-4)


def test_the_table_shows_a_subset_of_a_file_with_named_columns(learned, tmp_path, capsys):
    sheet = tmp_path / "[red]new.csv"
    sheet.write_text("Ask,Reply\n" + "blue dog,runs\n" * 5)
    columns = '{"prompt": "Ask", "completion": "Reply"}'
    assert main(["eval", str(learned), "--dataset", str(sheet), "--columns", columns, "--eval_subset", "2"]) == 0
    base, trained = capsys.readouterr().out.splitlines()[2:4]
    assert base.split()[:2] == ["[red]new.csv", "base"]
    assert "2 examples" in trained and "100.0%" in trained


def test_data_with_splits_is_scored_on_the_held_out_one(learned, tmp_path, capsys):
    write_chats(tmp_path / "train.jsonl", [("red cat", "runs")] * 3)
    write_chats(tmp_path / "test.jsonl", [("blue dog", "runs")])
    [found] = scores(capsys, learned, "--dataset", tmp_path).values()
    assert found["trained"]["examples"] == 1


def test_conversations_are_refused_for_a_model_without_chat_tokens(learned, chat_file, tmp_path, capsys):
    run = shutil.copytree(learned, tmp_path / "run", ignore=shutil.ignore_patterns("*.jinja", "checkpoint-*"))
    for path in (run / "final").glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<|im_start|>", "<s>"))
    assert main(["eval", str(run), "--dataset", str(chat_file)]) == 2
    assert "was trained without a chat template" in capsys.readouterr().err
