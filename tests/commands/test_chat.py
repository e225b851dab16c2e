import io
import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_ext.cli import main
from hf_ext.commands import chat
from tests.commands.runs import ANSWERS, train


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that reaches the model."""
    seen, answer = [], chat._answer

    def spy(model, tokenizer, ids, *rest):
        seen.append(tokenizer.decode(ids))
        return answer(model, tokenizer, ids, *rest)

    monkeypatch.setattr(chat, "_answer", spy)
    return seen


def test_prompt_prints_the_trained_answer_and_nothing_else(learned, capsys):
    assert main(["chat", str(learned), "--prompt", "red cat"]) == 0
    assert capsys.readouterr() == (ANSWERS["red cat"] + "\n", "")


def test_a_spreadsheet_becomes_a_merged_model_that_answers(learned, tmp_path, capsys):
    run = shutil.copytree(learned, tmp_path / "run")
    assert main(["merge", str(run)]) == 0
    (run / "final" / "adapter_model.safetensors").unlink()
    capsys.readouterr()
    assert main(["chat", str(run / "merged"), "--prompt", "the green bird"]) == 0
    assert capsys.readouterr().out == ANSWERS["the green bird"] + "\n"


def test_a_conversation_keeps_its_turns_until_new(learned, prompts, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("blue dog\n\nred cat\n/new\nhill\n"))
    assert main(["chat", str(learned), "--max_new_tokens", "8"]) == 0
    first, second, third = (
        f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n" for q in ("blue dog", "red cat", "hill")
    )
    assert prompts == [first, f"{first}runs<|im_end|>\n{second}", third]


def test_the_oldest_turns_go_when_the_context_is_full_and_the_system_message_stays(learned, prompts, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"red{' cat' * 1200}\nblue{' dog' * 1200}\n"))
    assert main(["chat", str(learned), "--max_new_tokens", "2", "--system", "sings"]) == 0
    assert prompts[1].startswith("<|im_start|>system\nsings<|im_end|>\n<|im_start|>user\nblue dog")


def test_a_prompt_longer_than_the_context_is_refused(learned, capsys):
    assert main(["chat", str(learned), "--prompt", " cat" * 3000]) == 2
    assert "the model takes 2,048" in capsys.readouterr().err


def test_the_template_is_the_one_trained_on(model_dir, chat_file, tmp_path, prompts):
    run = train(tmp_path, model_name_or_path=model_dir, dataset=chat_file, chat_template="alpaca", max_steps=1)
    assert main(["chat", str(run), "--prompt", "red cat", "--max_new_tokens", "1"]) == 0
    assert prompts[0].endswith("### Instruction:\nred cat\n\n### Response:")


def test_a_model_trained_on_plain_text_continues_it(model_dir, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("the red cat sleeps near the river")
    settings = {"dataset": tmp_path / "text.txt", "finetune_type": "full", "max_steps": 1}
    run = train(tmp_path / "run", model_name_or_path=model_dir, **settings)
    capsys.readouterr()
    assert main(["chat", str(run), "--prompt", "the red", "--max_new_tokens", "3"]) == 0
    tokenizer = AutoTokenizer.from_pretrained(run / "final")
    ids = AutoModelForCausalLM.from_pretrained(run / "final").generate(
        **tokenizer("the red", return_tensors="pt"), max_new_tokens=3
    )
    printed = capsys.readouterr()
    assert printed.out == tokenizer.decode(ids[0, -3:], skip_special_tokens=True) + "\n"
    assert "cut at 3 tokens" in printed.err
