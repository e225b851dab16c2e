import json
from dataclasses import asdict
from operator import attrgetter

import pytest

from hf_ext.data.prompting import Prompting
from hf_ext.system.errors import UserError
from tests.data.rows import assistant, user

ROW = {"title": "T", "body": "B", "label": "L"}
TOOL = {"name": "f", "parameters": {}}
TURNS = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


@pytest.mark.parametrize(
    ("row", "answer", "keys"),
    [
        (ROW, "label", {"prompt_template": "{title}: {body}?", "answer_template": "{label}!", "system_prompt": "S"}),
        (ROW, "label", {"columns": {"prompt": ["title", "body"], "completion": ["label"]}}),
        (ROW, "label", {"columns": {"prompt": "body", "completion": "label"}}),
        ({"instruction": "I", "input": "X", "output": "A"}, "output", {"chat_template": "alpaca"}),
        ({"instruction": "I", "question": "Q", "answer": "A", "system": "S"}, "answer", {}),
        ({"conversations": TURNS, "tools": [TOOL]}, None, {"chat_template": "qwen2_5"}),
        ({"dialog": TURNS, "chat_template_kwargs": {"enable_thinking": False}}, None, {"chat_template": "qwen3"}),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "chosen", {"objective": "sft"}),
        ({"conversations": TURNS[:1], "chosen": TURNS[1], "rejected": TURNS[1]}, "chosen", {"objective": "sft"}),
    ],
)
def test_a_row_is_asked_as_it_was_trained_with_or_without_its_answer(row, answer, keys, write, prepare, tokenizer):
    prepared = prepare(write([row]), **keys)
    prompting = Prompting(**json.loads(json.dumps(asdict(prepared.summary)))["prompting"])
    example = prepared.train[0]
    untrained = example["input_ids"][: [label != -100 for label in example["labels"]].index(True)]
    for given in (row, {name: value for name, value in row.items() if name != answer}):
        messages, tools, kwargs = attrgetter("messages", "tools", "template_kwargs")(prompting.request(given))
        asked = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, **kwargs)
        assert asked["input_ids"] == untrained


def test_a_text_fills_the_only_field_and_a_missing_field_is_named():
    one, two = Prompting(prompt_template="Say {a}, {a}"), Prompting(columns={"prompt": ["a", "b"], "completion": "c"})
    assert (Prompting().fields, one.fields, two.fields) == ([], ["a"], ["a", "b"])
    assert one.request("x").messages == [user("Say x, x")]
    assert Prompting().request("x").messages == two.request({"messages": [user("x")]}).messages == [user("x")]
    with pytest.raises(UserError, match='needs "b"'):
        two.request({"a": "x"})


@pytest.mark.parametrize(("last", "shared"), [("S", "S"), ("other", None), ("", None)])
def test_only_a_system_prompt_that_all_rows_share_travels(last, shared, write, prepare):
    rows = [{"system": system, "messages": [user("Q"), assistant("A")]} for system in ["S"] * 300 + [last]]
    for _ in ("prepared", "from the cache"):
        assert prepare(write(rows)).summary.prompting.system_prompt == shared


def test_plain_text_has_no_prompting(write, prepare):
    assert prepare(write([{"text": "red"}])).summary.prompting is None
