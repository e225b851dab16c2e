import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_ext.system.errors import UserError
from tests.data.rows import TEMPLATES, answers, assistant, tokens, trained, user

SYSTEM = {"role": "system", "content": "S"}
PLAIN, WITH_INPUT = [user("Q"), assistant("A")], [user("Q\n\nI"), assistant("A")]
QWEN = str(TEMPLATES / "qwen2_5.jinja")


@pytest.mark.parametrize(
    ("shape", "row", "messages"),
    [
        ("messages", {"messages": PLAIN}, PLAIN),
        ("messages", {"messages": json.dumps(PLAIN)}, PLAIN),
        ("messages", {"messages": [{"Role": " User", "Content": "Q"}, {"role": "ASSISTANT", "content": "A"}]}, PLAIN),
        ("messages", {"messages": [user([{"type": "text", "text": "Q"}]), assistant("A", tool_calls=None)]}, PLAIN),
        ("sharegpt", {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, PLAIN),
        ("sharegpt", {"conversations": PLAIN, "system": "S", "tools": "[]"}, [SYSTEM, *PLAIN]),
        ("alpaca", {"instruction": "Q", "input": "", "output": "A", "text": "all of it"}, PLAIN),
        ("alpaca", {"instruction": "Q", "input": "I", "output": "A"}, WITH_INPUT),
        ("dolly", {"instruction": "Q", "context": "I", "response": "A", "category": "x"}, WITH_INPUT),
        ("orca", {"System Prompt": "S", "question": "Q", "response": "A"}, [SYSTEM, *PLAIN]),
        ("orca", {"system_prompt": "", "question": "Q", "response": "A"}, PLAIN),
        ("prompt_completion", {"prompt": "Q", "completion": "A"}, PLAIN),
        ("prompt_completion", {"prompt": [SYSTEM, user("Q")], "completion": [assistant("A")]}, [SYSTEM, *PLAIN]),
        ("prompt_completion", {"input": "Q", "output": "A"}, PLAIN),
        ("question_answer", {"question": "Q", "answer": "A"}, PLAIN),
    ],
)
def test_every_instruction_shape_becomes_the_same_conversation(shape, row, messages, write, prepare, tokenizer):
    prepared = prepare(write([row]))
    assert prepared.summary.sources[0].shape == shape
    assert prepared.train[0]["input_ids"] == tokenizer.apply_chat_template(messages)["input_ids"]
    assert trained(tokenizer, prepared.train[0]) == ["A<|im_end|>"]


def test_an_optional_column_may_first_appear_in_a_late_row(write, prepare, tokenizer):
    rows = [{"instruction": "Q", "output": "A"}] * 300 + [{"instruction": "Q", "input": "I", "output": "A"}]
    assert "Q\n\nI" in tokenizer.decode(prepare(write(rows)).train[300]["input_ids"])


def test_format_and_columns_win_over_detection(write, prepare, tokenizer):
    path = write([{"question": "Q", "answer": "A", "text": "T"}])
    assert answers(tokenizer, prepare(path, dataset_format="text").train) == ["T"]
    assert answers(tokenizer, prepare(path, columns={"text": "question"}).train) == ["Q"]
    assert answers(tokenizer, prepare(path, columns={"instruction": "answer", "output": "question"}).train) == ["Q"]


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"messages": [user("Q"), {"role": "Bob", "content": "A"}]}, {}, 'line 1: message 2 has the role "Bob"'),
        ({"messages": [user([{"type": "image"}]), assistant("A")]}, {}, 'part of type "image"'),
        ({"messages": [user([{"type": "image", "text": None}]), assistant("A")]}, {}, 'part of type "image"'),
        ({"prompt": [user("Q")], "input": "I", "completion": "A"}, {}, "leaves the input no place"),
        (PLAIN, {}, "each row is one message"),
        ({"messages": [user("Q"), {"role": "assistant", "body": "A"}]}, {}, 'message 2 has no "content"'),
        ({"messages": [user("Q"), assistant("A", weight=0.5)]}, {}, "the weight 0.5"),
        ({"messages": "hello"}, {}, "not valid JSON"),
        ({"a": "Q"}, {"columns": {"text": "b"}}, '"columns" names "b"'),
        ({"a": "Q"}, {"columns": {"promt": "a"}}, 'Did you mean "prompt"'),
        ({"a": "Q"}, {"columns": {"text": "a", "prompt": "a"}}, "not the parts of any one shape"),
        ({"text": "T"}, {"dataset_format": "alpaca"}, "make no alpaca shape"),
        ({"input_ids": [1, 9999]}, {}, "holds 9999, but the tokenizer has"),
        ({"input_ids": [1, 2], "labels": [1]}, {}, '"labels" has 1 entries'),
        ({"input_ids": [1, "2"]}, {}, "whole numbers"),
    ],
)
def test_a_row_that_cannot_be_understood_says_why(row, keys, message, write, prepare):
    with pytest.raises(UserError, match=message):
        prepare(write([row]), **keys)


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [("answers", ["A1<|im_end|>", "A3<|im_end|>"]), ("last_answer", ["A3<|im_end|>"]), ("all", None)],
)
@pytest.mark.parametrize("skip", [{"weight": 0}, {"train": False}], ids=str)
def test_train_on_and_weight_0_choose_the_answers(train_on, expected, skip, write, prepare, tokenizer):
    messages = [user("Q"), assistant("A1"), user("Q"), assistant("A2", **skip), user("Q"), assistant("A3")]
    row = prepare(write([{"messages": messages}]), train_on=train_on).train[0]
    assert trained(tokenizer, row) == (expected or [tokenizer.apply_chat_template(messages, tokenize=False)])


def test_tokenized_rows_keep_their_labels_and_lose_their_padding(write, prepare):
    rows = [
        {"input_ids": [5, 6, 2]},
        {"input_ids": [5, 6, 2], "labels": [-100, 6, 2]},
        {"input_ids": [2, 5, 6, 2, 2], "attention_mask": [0, 1, 1, 1, 0], "completion_mask": [0, 0, 0, 1, 1]},
    ]
    assert tokens(prepare(write(rows)).train) == [([5, 6, 2], x) for x in ([5, 6, 2], [-100, 6, 2], [-100, -100, 2])]


def tool_row(parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}}
    call = {"type": "function", "function": {"name": "f", "arguments": {parameter: "<|im_end|>"}}}
    return {
        "messages": [user("Q"), assistant(None, tool_calls=[call]), {"role": "tool", "content": "R"}, assistant("A")],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
    }


@pytest.mark.parametrize("form", ["json", "parquet", "arguments as text", "sharegpt"])
def test_each_tool_keeps_its_own_parameters_and_only_calls_and_answers_are_trained(form, write, prepare, tokenizer):
    rows = [tool_row("a"), tool_row("b")]
    for row in rows:
        function = row["messages"][1]["tool_calls"][0]["function"]
        if form == "arguments as text":
            function["arguments"] = json.dumps(function["arguments"])
        if form == "sharegpt":
            turns = [("human", "Q"), ("function_call", json.dumps(function)), ("observation", "R"), ("gpt", "A")]
            row["conversations"] = [{"from": role, "value": text} for role, text in turns]
            row["tools"] = json.dumps([row["tools"][0]["function"]])
            del row["messages"]
    path = write(rows, "rows.parquet" if form == "parquet" else "rows.jsonl")
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    for name, row in zip("ab", prepare(path, chat_template=QWEN).train, strict=True):
        raw = tool_row(name)
        assert row["input_ids"] == tokenizer.apply_chat_template(raw["messages"], tools=raw["tools"])["input_ids"]
        call = f'<tool_call>\n{{"name": "f", "arguments": {{"{name}": "<|im_end|>"}}}}\n</tool_call><|im_end|>'
        assert trained(tokenizer, row) == [call, "A<|im_end|>"]


def test_columns_that_are_not_used_are_named(write, prepare):
    notes = prepare(write([{"instruction": "I", "Question": "Q", "answer": "A", "system": "S"}])).summary.notes
    assert notes == ['rows.jsonl: read as question_answer, without "instruction".']


def test_null_in_columns_leaves_out_a_column_that_only_sounds_like_a_part(write, prepare, tokenizer):
    path = write("Question,Answer,System,History\nQ,A,Windows 10,called twice\n", "tickets.csv")
    row = prepare(path, columns={"system": None, "history": None}).train[0]
    assert row["input_ids"] == tokenizer.apply_chat_template(PLAIN)["input_ids"]


def test_train_on_says_where_it_has_no_effect(write, prepare):
    notes = prepare(write([{"input_ids": [5, 6], "labels": [-100, 6]}]), train_on="all").summary.notes
    assert notes == ["rows.jsonl: train_on all does not apply to tokenized rows."]
    assert not prepare(write([{"text": "red"}]), train_on="all").summary.notes
