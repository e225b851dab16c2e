import sys
from importlib.util import find_spec

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import hf_ext
from hf_ext.cli import main
from hf_ext.export.card import card_text
from hf_ext.model.classes import auto_name, continues_text
from hf_ext.outputs.folder import OutputFolder
from tests.commands.runs import train
from tests.export.finished import disturb, finished_run
from tests.families import family
from tests.hub import hub
from tests.model.build import load, logits, saved
from tests.model.test_published import assert_whole, published
from tests.runner.forked import flags, read, weights
from tests.tiny import tiny_tokenizer

__all__ = ["hub"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model_type": "gemma3"}, "AutoModelForCausalLM"),
        ({"model_type": "qwen3_5"}, "AutoModelForImageTextToText"),
        ({"model_type": "qwen3_5", "architectures": ["Qwen3_5ForCausalLM"]}, "AutoModelForCausalLM"),
        ({"model_type": "voxtral"}, "AutoModelForMultimodalLM"),
        ({"model_type": "own", "auto_map": {"AutoModelForImageTextToText": "own.Own"}}, "AutoModelForImageTextToText"),
    ],
)
def test_the_loader_is_the_one_that_gives_the_published_class(settings, expected):
    assert auto_name(settings) == expected


@pytest.mark.parametrize("kind", ["blip-2", "pix2struct", "t5gemma2", "qwen2_5_omni", "vit"])
def test_a_model_that_needs_more_than_text_is_not_taken(kind):
    assert not continues_text(AutoConfig.for_model(kind))


@pytest.mark.skipif(find_spec("timm"), reason="timm is installed")
@pytest.mark.parametrize("command", ["check", "run"])
def test_a_missing_package_is_named(tmp_path, chat_file, capsys, command):
    config = AutoConfig.for_model("gemma3n")
    config.save_pretrained(saved(family("Gemma 3n"), tmp_path / "base"))
    keys = {"model_name_or_path": tmp_path / "base", "dataset": chat_file, "output_dir": tmp_path / "out"}
    assert main([command, *flags(keys)]) == 2
    assert "pip install timm" in capsys.readouterr().err


@pytest.mark.parametrize("finetune_type", ["qlora", "full"])
def test_each_command_and_the_cards_code_open_a_wrapper(tmp_path, chat_file, capsys, monkeypatch, finetune_type):
    keys = {"model_name_or_path": saved(family("Mistral 3"), tmp_path / "base"), "dataset": chat_file, "eval_size": 2}
    keys |= {"finetune_type": finetune_type, "max_steps": 2, "added_tokens": ["<note>"]}
    assert main(["check", *flags(keys)]) == 0
    run = OutputFolder(train(tmp_path / "run", **keys))
    printed = capsys.readouterr().err.partition("Load it")[2]
    short = ["--max_new_tokens", "2"]
    assert main(["eval", str(run.path)]) == main(["chat", str(run.path), "--prompt", "red", *short]) == 0
    assert (
        main(["predict", str(run.path), "--dataset", str(chat_file), "--output", str(tmp_path / "a.csv"), *short]) == 0
    )
    opened = [hf_ext.load(run.path).model()[0], eval(printed.strip(), dict(sys.modules))]
    if finetune_type == "qlora":
        assert main(["merge", str(run.path)]) == 0
    for folder in (run.final, run.merged) if run.has_merged() else (run.final,):
        monkeypatch.chdir(folder)
        for repo in (None, str(folder)):
            code = card_text(run, folder == run.merged, repo).split("```python\n")[1].split("```")[0]
            exec(code.replace("path/to/the/base", str(tmp_path / "base")).replace("=256", "=2"), found := {})
            opened.append(found["model"])
    assert all(any("vision_tower" in name for name, _ in model.named_parameters()) for model in opened)


def test_a_pushed_wrapper_is_whole(tmp_path, chat_file, hub):
    base = published("Qwen3.5", tmp_path / "base")
    run, *_ = finished_run(tmp_path / "run", base, chat_file)
    assert main(["merge", str(run.path)]) == main(["push", str(run.path), "--hub_merged_model_id", "me/tuned"]) == 0
    assert_whole(hub.repos["me/tuned"].download(tmp_path / "pushed"), base)


def test_an_adapter_of_the_text_class_is_continued_in_that_class(tmp_path):
    base = saved(family("Qwen4"), tmp_path / "base")
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"])
    theirs = disturb(get_peft_model(AutoModelForCausalLM.from_pretrained(base), config))
    theirs.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logits(load(base, adapter_name_or_path=str(tmp_path / "adapter"))[0]), logits(theirs))


@pytest.mark.parametrize("name", ["Gemma 3", "Qwen3.5", "Qwen3-MoE"])
def test_a_full_checkpoint_resumes_in_its_class_with_the_weights_that_its_optimizer_has(tmp_path, chat_file, name):
    base, ids = saved(family(name), tmp_path / "base"), torch.arange(3, 9)
    args = transformers.TrainingArguments(tmp_path / "stock", use_cpu=True, max_steps=2, save_steps=1)
    model = AutoModelForCausalLM.from_pretrained(base)
    transformers.Trainer(model, args, train_dataset=[{"input_ids": ids, "labels": ids}]).train()
    keys = {"model_name_or_path": base, "dataset": chat_file, "finetune_type": "full", "eval_size": 0}
    theirs = train(tmp_path / "theirs", resume_from_checkpoint=tmp_path / "stock/checkpoint-1", **keys)
    assert read(theirs / "final/config.json")["architectures"] == [type(model).__name__]

    ours = train(tmp_path / "ours", max_steps=2, save_steps=1, **keys)
    again = train(tmp_path / "again", resume_from_checkpoint=ours / "checkpoint-1", max_steps=2, **keys)
    torch.testing.assert_close(weights(again / "final"), weights(ours / "final"), rtol=0, atol=0)


def test_the_best_weights_come_back_though_a_checkpoint_splits_the_experts(tmp_path, chat_file):
    keys = {"model_name_or_path": saved(family("Qwen3-MoE"), tmp_path / "base"), "finetune_type": "full"}
    keys |= {"max_steps": 2, "eval_steps": 1, "save_steps": 1, "warmup_steps": 0, "learning_rate": 1e-3}
    run = train(
        tmp_path / "run",
        dataset=chat_file,
        load_best_model_at_end=True,
        metric_for_best_model="loss",
        greater_is_better=True,
        **keys,
    )
    torch.testing.assert_close(weights(run / "final"), weights(run / "checkpoint-1"), rtol=0, atol=0)


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    base = saved(family("Mistral 3"), tmp_path)
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}!"}')
    assert load(base)[1].chat_template == "{{ messages[0].content }}!" != tiny_tokenizer().chat_template
