import json

import pytest

from hf_ext.data.prepare import prepare_data
from hf_ext.recipe.fields import DataArguments
from tests.tiny import tiny_tokenizer


def prepared(folder, rows, max_length=200, **keys):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = DataArguments(dataset=str(folder / "rows.jsonl"), **keys)
    return prepare_data(data, tiny_tokenizer(), max_length=max_length, seed=0, cache_dir=str(folder))


@pytest.mark.parametrize(
    ("answer", "labels"),
    [
        (lambda i: "猫" if i % 3 else " a dog ", ["猫", "a dog"]),
        (lambda i: f"<think>{i}</think>\n{'no' if i % 3 else 'yes'}", ["no", "yes"]),
        (lambda i: f"answer {i}", None),
        (lambda i: json.dumps({"odd": i % 2}), None),
    ],
)
def test_few_short_answers_are_labels_with_the_commonest_first(answer, labels, tmp_path):
    rows = [{"prompt": f"row {i}", "completion": answer(i)} for i in range(30)]
    assert prepared(tmp_path, rows).summary.labels == labels


@pytest.mark.parametrize("train_on", ["answers", "last_answer", "all"])
def test_a_question_is_a_chat_up_to_its_last_answer_unless_that_was_cut(train_on, tmp_path):
    def chat(i, last):
        turns = zip(["user", "assistant"] * 2, [f"red {i}", "cat", "blue", last], strict=True)
        return {"messages": [{"role": role, "content": text} for role, text in turns], "id": i}

    rows = [chat(0, "dog " * 300), chat(1, "dog runs"), chat(2, "bird")]
    data = prepared(tmp_path, rows, train_on=train_on, eval_dataset=str(tmp_path / "rows.jsonl"))
    for question, row in zip(data.questions.read(columns=True), rows[1:], strict=True):
        *asked, last = row["messages"]
        assert question.ids == tiny_tokenizer().apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        assert (question.reference, question.row) == (last["content"], row | {"prompt": asked})


def test_plain_text_asks_nothing(tmp_path):
    data = prepared(tmp_path, [{"text": f"red cat {i}"} for i in range(30)])
    assert data.eval and not data.questions.read() and data.summary.labels is None
