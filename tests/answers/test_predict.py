import json
from unittest.mock import Mock

import pandas as pd
import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM

from hf_ext.answers import predict as predicting
from hf_ext.answers.predict import predict, text_of
from hf_ext.cli import main
from hf_ext.system.errors import UserError
from tests.export.finished import finished_run
from tests.tiny import tiny_tokenizer


def run_on(rows, tmp_path, model_dir, **keys):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return finished_run(tmp_path / "run", model_dir, tmp_path / "rows.jsonl", finetune_type="full", **keys)


def stock_answer(run, tokenizer, text):
    inputs = tokenizer(text, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(run.final).generate(**inputs, max_new_tokens=5)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.fixture
def asked(monkeypatch):
    """The token ids that reach the generator."""
    seen, generate = [], predicting.generate
    monkeypatch.setattr(
        predicting,
        "generate",
        lambda model, prompts, *rest, **more: seen.extend(prompts) or generate(model, prompts, *rest, **more),
    )
    return seen


def test_every_form_of_a_question_gets_stock_generates_answer(tmp_path, model_dir):
    run, _, tokenizer = run_on([{"Question": "red cat", "Answer": "sleeps"}], tmp_path, model_dir)
    questions = ["red cat", "the green bird sings near the hill"]
    expected = [
        stock_answer(run, tokenizer, f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")
        for text in questions
    ]
    assert expected[0] != expected[1]
    chats = [[{"role": "user", "content": text}] for text in questions]
    answered = [[*chat, {"role": "assistant", "content": "runs"}] for chat in chats]
    for inputs in (
        questions,
        chats,
        answered,
        [{"Question": text} for text in questions],
        pd.DataFrame({"Question": questions, "Answer": ["runs", None]}),
        Dataset.from_dict({"Question": questions}),
        Dataset.from_dict({"messages": answered}).to_pandas(),
    ):
        assert predict(run, inputs, 5) == expected


def test_a_model_trained_on_plain_text_continues_it(tmp_path, model_dir):
    run, _, tokenizer = run_on([{"text": "the red cat sleeps"}], tmp_path, model_dir)
    assert predict(run, ["the red", {"text": "the red"}], 5) == [stock_answer(run, tokenizer, "the red")] * 2
    with pytest.raises(UserError, match="Input 1: The model was trained on plain text"):
        predict(run, [[{"role": "user", "content": "the red"}]], 5)


@pytest.mark.parametrize(
    ("row", "answer", "keys"),
    [
        ({"instruction": "red", "input": "cat", "output": "runs"}, "output", {"chat_template": "alpaca"}),
        ({"q": "red", "system": "sings", "a": "runs"}, "a", {"columns": {"prompt": "q", "completion": "a"}}),
    ],
)
def test_a_row_is_asked_with_the_ids_that_it_was_trained_with(row, answer, keys, tmp_path, model_dir, asked):
    run, _, _ = run_on([row], tmp_path, model_dir, **keys)
    assert main(["check", str(run.recipe), "--output_dir", str(tmp_path / "o"), "--dump", str(tmp_path / "ids")]) == 0
    trained = json.loads((tmp_path / "ids").read_text())
    start = next(index for index, label in enumerate(trained["labels"]) if label != -100)
    predict(run, [row, {name: value for name, value in row.items() if name != answer}], 1)
    assert asked == [trained["input_ids"][:start]] * 2


def test_a_bad_input_is_named_before_any_is_answered(tmp_path, model_dir, asked):
    run, _, _ = run_on([{"prompt": "red cat", "completion": "sleeps"}], tmp_path, model_dir)
    for bad, words in [(7, "of type int"), (" cat" * 3000, "the model takes 2,048"), ({"colour": "red"}, "no prompt")]:
        with pytest.raises(UserError, match=f"Input 2: .*{words}"):
            predict(run, ["red cat", bad], 5)
    with pytest.raises(UserError, match="a list of inputs"):
        predict(run, "red cat", 5)
    assert not asked


def test_empty_reasoning_is_no_part_of_a_prediction():
    tokenizer = tiny_tokenizer()
    texts = ["<think>\n\n</think>\n\ncat", "<think>why</think>cat"]
    assert [text_of(Mock(ids=tokenizer.encode(text)), tokenizer) for text in texts] == ["cat", texts[1]]
