import pytest
import torch
from peft import AutoPeftModelForCausalLM
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from hf_ext.report.excerpts import Span, spans
from hf_ext.runner.loop.scoring import Scoring
from tests.commands.runs import ANSWERS, learned, train
from tests.runner.faults import Signal
from tests.runner.forked import read, run

__all__ = ["learned"]


@pytest.fixture(scope="module")
def settings(model_dir, chat_file):
    noisy = {"lora_dropout": 0.2, "neftune_noise_alpha": 5, "learning_rate": 1e-2, "bf16": False, "use_cpu": True}
    return {"model_name_or_path": model_dir, "dataset": chat_file, "eval_size": 3, "max_steps": 4, **noisy}


@pytest.fixture(scope="module")
def straight(settings, tmp_path_factory):
    return train(tmp_path_factory.mktemp("straight"), **settings)


def test_answers_are_what_the_stock_models_generate_for_each_prompt_alone(straight, model_dir):
    samples, tokenizer = read(straight / "samples.json"), AutoTokenizer.from_pretrained(model_dir)
    stock = {
        "before": AutoModelForCausalLM.from_pretrained(model_dir),
        "after": AutoPeftModelForCausalLM.from_pretrained(straight / "final"),
    }
    assert len({len(tokenizer.encode(sample["prompt"])) for sample in samples["prompts"]}) > 1
    for when, model in stock.items():
        for sample, answer in zip(samples["prompts"], samples[when], strict=True):
            inputs = tokenizer(sample["prompt"], return_tensors="pt")
            output = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
            assert answer["text"] == tokenizer.decode(output).removesuffix("<|im_end|>")


@torch.no_grad()
def test_the_highest_losses_are_those_of_the_stock_model_in_order(learned):
    model = AutoPeftModelForCausalLM.from_pretrained(learned / "final")
    encode, losses = AutoTokenizer.from_pretrained(learned / "final").encode, {}
    for question, answer in ANSWERS.items():
        prompt = encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
        wanted = encode(f"{answer}<|im_end|>")
        ids, labels = torch.tensor([prompt + wanted]), torch.tensor([[-100] * len(prompt) + wanted])
        losses[f"{answer}<|im_end|>"] = model(input_ids=ids, labels=labels).loss.item()
    shown = {found["spans"][1]["text"]: found["loss"] for found in read(learned / "samples.json")["highest_loss"]}
    assert shown == pytest.approx(losses, rel=1e-4)
    assert list(shown) == sorted(losses, key=losses.get, reverse=True)


def test_samples_do_not_change_training_and_their_failure_does_not_end_it(
    settings, straight, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(Scoring, "_replies", lambda *_: 1 / 0)
    monkeypatch.setattr("hf_ext.runner.deliver.write_report", lambda folders: 1 / 0)
    weights = "final/adapter_model.safetensors"
    assert (train(tmp_path, **settings) / weights).read_bytes() == (straight / weights).read_bytes()
    said = capsys.readouterr().err
    assert said.count("The model is not affected") == said.count("Traceback") == said.count("in <lambda>") == 3


def test_a_resumed_run_keeps_the_answers_from_before_training(settings, straight, tmp_path):
    assert run(settings | {"output_dir": tmp_path}, Signal(step=2)).status == 143
    resumed, expected = read(train(tmp_path, **settings) / "samples.json"), read(straight / "samples.json")
    assert resumed["before"] == expected["before"] != expected["after"] == resumed["after"]


@pytest.mark.parametrize("engine", [{"fsdp": True}, {"deepspeed": "zero3"}], ids=["fsdp", "zero3"])
def test_sharded_ranks_give_the_same_answers_before_training(engine, settings, straight, tmp_path):
    run(settings | engine | {"output_dir": tmp_path, "max_steps": 1}, ranks=2).ok()
    samples = read(tmp_path / "samples.json")
    assert samples["before"] == read(straight / "samples.json")["before"]
    assert len(samples["after"]) == 3


def test_spans_keep_the_space_that_sentencepiece_drops_at_a_start():
    words = Tokenizer(models.WordLevel({"▁ask": 0, "▁reply": 1}, unk_token="▁ask"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    found = spans({"input_ids": [0, 1], "labels": [-100, 1]}, PreTrainedTokenizerFast(tokenizer_object=words))
    assert found == [Span("ask", False), Span(" reply", True)]
