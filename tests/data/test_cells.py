import pytest

from hf_ext.system.errors import UserError
from tests.data.rows import answers, assistant, user

ROW = {"Best Name": "N", "price": 7, "more": {"tags": ["x", "y"]}, "context": "C", "trap": "{price}", "answer": "A"}


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{Best Name} costs $${price}, or $5", "N costs $7, or $5"),
        ("{more.tags}|{more.tags.1}", "x\ny|y"),
        ('{"a": {"b": {price}}} {} {x: 1}', '{"a": {"b": 7}} {} {x: 1}'),
        ('{{"a": "{price}"}} {{price}} {{{price}}}', '{"a": "7"} {price} {7}'),
        ("{trap}", "{price}"),
    ],
)
def test_a_template_substitutes_names_and_nothing_else(template, text, write, prepare, tokenizer):
    row = prepare(write([ROW]), prompt_template=template).train[0]
    assert row["input_ids"] == tokenizer.apply_chat_template([user(text), assistant("A")])["input_ids"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{prise}", 'names "prise", but the columns here are'),
        ("{price.__class__}", 'names "price.__class__"'),
        ("{{ price }}", "names no column"),
        ("${price}", r"write \$\${price}"),
    ],
)
def test_a_template_that_cannot_be_filled_is_refused(template, message, write, prepare):
    with pytest.raises(UserError, match=message):
        prepare(write([ROW]), prompt_template=template)


def test_a_list_of_columns_is_a_json_object_as_an_answer(write, prepare, tokenizer):
    path = write([{"text": "T", "who": 'é "x"', "age": 7}, {"text": "T", "who": "", "age": None}])
    prepared = prepare(path, columns={"prompt": "text", "completion": ["who", "age"]})
    assert answers(tokenizer, prepared.train) == ['{"who": "é \\"x\\"", "age": 7}']


def test_a_name_that_leads_through_a_list_makes_a_row_of_each_entry(write, prepare, tokenizer):
    row = {"parts": [{"body": b, "qas": [{"q": q, "a": b + q} for q in "12"]} for b in "xy"]}
    train = prepare(write([row]), prompt_template="{parts.body}{parts.qas.q}?", answer_template="{parts.qas.a}").train
    assert answers(tokenizer, train) == ["x1", "x2", "y1", "y2"]
    assert "x2?" in tokenizer.decode(train[1]["input_ids"])


def test_the_system_prompt_is_for_rows_that_have_none(write, prepare, tokenizer):
    chat, own = [user("Q"), assistant("A")], {"role": "system", "content": "OWN"}
    path = write([{"messages": chat}, {"messages": [own, *chat]}, {"messages": chat, "system": "OWN"}])
    for row, system in zip(prepare(path, system_prompt="S").train, ["S", "OWN", "OWN"], strict=True):
        assert row["input_ids"] == tokenizer.apply_chat_template([own | {"content": system}, *chat])["input_ids"]


def test_each_key_that_changes_the_prompt_changes_the_tokens_and_the_fingerprint(write, prepare):
    path = write([{"question": "Q", "answer": "A"}])
    keys = [{}, {"system_prompt": "S"}, {"prompt_template": "{question}?"}, {"answer_template": "{answer}!"}]
    keys += [{"columns": {"prompt": ["question"]}}, {"chat_template_kwargs": {"enable_thinking": False}}]
    runs = [prepare(path, chat_template="smollm3", **each) for each in keys]
    assert len({run.fingerprint for run in runs}) == len({str(run.train[0]) for run in runs}) == len(keys)
