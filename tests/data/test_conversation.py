import json

import pytest

from hf_ext.system.errors import UserError
from tests.data.rows import answers, assistant, trained, user

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
ABOUT = {"name": "tide", "description": "D"}
FUNCTION = ABOUT | {"parameters": SCHEMA}
PORTS = [{"port": "Brest"}, {"port": "Cork"}]
RESULT = {"metres": 4}
CALLS = [{"name": "tide", "arguments": port} for port in PORTS]
TOOLS = [{"type": "function", "function": FUNCTION}]
MEANT = [
    {"role": "system", "content": "S"},
    user("Q"),
    assistant("", reasoning_content="R", tool_calls=[{"type": "function", "function": call} for call in CALLS]),
    *[{"role": "tool", "content": json.dumps(RESULT)}] * 2,
    assistant("A"),
]


def turns(question, calls, results, answer, key="content", model="assistant", tool="user"):
    roles = ("user", model, tool, model)
    return [{"role": r, key: parts} for r, parts in zip(roles, ([question], calls, results, [answer]), strict=True)]


FORMS = {
    "anthropic": {
        "system": [{"type": "text", "text": "S"}],
        "tools": [ABOUT | {"input_schema": SCHEMA}],
        "messages": turns(
            {"type": "text", "text": "Q"},
            [
                {"type": "thinking", "thinking": "R", "signature": "x"},
                *({"type": "tool_use", "id": "1", "name": "tide", "input": port} for port in PORTS),
            ],
            [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": json.dumps(RESULT)}]}]
            * 2,
            {"type": "text", "text": "A"},
        ),
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "S"}],
        "toolConfig": {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": turns(
            {"text": "Q"},
            [
                {"reasoningContent": {"reasoningText": {"text": "R"}}},
                *({"toolUse": {"toolUseId": "1", "name": "tide", "input": port}} for port in PORTS),
            ],
            [{"toolResult": {"toolUseId": "1", "content": [{"json": RESULT}]}}] * 2,
            {"text": "A"},
        ),
    },
    "gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "S"}]},
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "contents": turns(
            {"text": "Q"},
            [{"text": "R", "thought": True}, *({"functionCall": {"name": "tide", "args": port}} for port in PORTS)],
            [{"functionResponse": {"name": "tide", "response": RESULT}}] * 2,
            {"text": "A"},
            key="parts",
            model="model",
        ),
    },
    "llama-factory": {
        "tools": json.dumps(TOOLS),
        "messages": [
            {"role": "system", "content": [{"type": "text", "value": "S"}], "loss_weight": 0.0},
            user([{"type": "text", "value": "Q"}]),
            assistant(
                [{"type": "reasoning", "value": "R"}, *({"type": "tool_call", "value": json.dumps(c)} for c in CALLS)]
            ),
            *[{"role": "tool", "content": [{"type": "text", "value": json.dumps(RESULT)}]}] * 2,
            assistant([{"type": "text", "value": "A"}], loss_weight=1.0),
        ],
    },
    "sharegpt": {
        "system": "S",
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            {"from": "human", "value": "Q"},
            {"from": "function_call", "value": json.dumps(CALLS[0]), "reasoning": "R"},
            {"from": "function_call", "value": json.dumps(CALLS[1])},
            *[{"from": "observation", "value": json.dumps(RESULT)}] * 2,
            {"from": "gpt", "value": "A"},
        ],
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_vendors_form_gives_the_same_conversation(form, write, prepare, tokenizer):
    row = prepare(write([FORMS[form]]), chat_template="qwen3").train[0]
    assert tokenizer.decode(row["input_ids"]) == tokenizer.apply_chat_template(MEANT, tools=TOOLS, tokenize=False)
    assert len(trained(tokenizer, row)) == 2


@pytest.mark.parametrize(
    "part", [{"image": {"format": "png"}}, {"inlineData": {"data": "x"}}, {"type": "image_url", "value": "1.png"}]
)
def test_a_picture_is_refused_in_any_form(part, write, prepare):
    with pytest.raises(UserError, match="Only text can be trained on"):
        prepare(write([{"messages": [user([{"text": "Q"}, part]), assistant("A")]}]))


@pytest.mark.parametrize("turns", [["Q", "A"], [{"input": "Q", "output": "A"}], [{"human": "Q", "assistant": "A"}]])
def test_turns_without_roles_alternate(turns, write, prepare, tokenizer):
    row = prepare(write([{"conversation": turns}])).train[0]
    assert row["input_ids"] == tokenizer.apply_chat_template([user("Q"), assistant("A")])["input_ids"]


@pytest.mark.parametrize("flag", ["weight", "train", "training", "loss", "loss_weight", "loss_mask", "masked"])
def test_a_flag_on_a_turn_is_obeyed(flag, write, prepare, tokenizer):
    yes, no = (0, True) if flag == "masked" else (True, 0.0)
    messages = [user("Q"), assistant("NO", **{flag: no}), user("Q"), assistant("YES", **{flag: yes})]
    assert answers(tokenizer, prepare(write([{"messages": messages}])).train) == ["YES"]


@pytest.mark.parametrize(
    ("marks", "expected"),
    [((False, False), []), ((True, True), ["One. Two.<|im_end|>"]), ((True, False), ["One.", "<|im_end|>"])],
)
def test_train_detail_trains_the_characters_that_it_marks(marks, expected, write, prepare, tokenizer):
    detail = [{"begin_offset": a, "end_offset": b, "train": on} for a, b, on in zip((0, 4), (3, 8), marks, strict=True)]
    messages = [user("Q"), assistant("One. Two.", train_detail=detail), user("Q"), assistant("A")]
    assert trained(tokenizer, prepare(write([{"messages": messages}])).train[0]) == [*expected, "A<|im_end|>"]


@pytest.mark.parametrize(
    "orphan",
    [
        {"system": "S", "question": " ", "answer": "ORPHAN"},
        {"system": "S", "messages": [user(""), assistant("ORPHAN")]},
        {"messages": [assistant("ORPHAN")]},
    ],
)
def test_an_answer_to_nothing_is_dropped_and_counted(orphan, write, prepare, tokenizer):
    whole = {"messages": [user("Q"), assistant("A")]} if "messages" in orphan else {"question": "Q", "answer": "A"}
    prepared = prepare(write([orphan, whole]))
    assert (answers(tokenizer, prepared.train), prepared.summary.sources[0].dropped) == (["A"], 1)


def test_a_rows_template_variables_win_over_the_recipes(write, prepare, tokenizer):
    chat, own = [user("Q"), assistant("A")], [{"enable_thinking": True}, None]
    path = write([{"messages": chat, "chat_template_kwargs": kwargs} for kwargs in own])
    train = prepare(path, chat_template="smollm3", chat_template_kwargs={"enable_thinking": False}).train
    for row, thinking in zip(train, (True, False), strict=True):
        assert row["input_ids"] == tokenizer.apply_chat_template(chat, enable_thinking=thinking)["input_ids"]


def test_a_row_cannot_bring_a_chat_template_of_its_own(write, prepare):
    with pytest.raises(UserError, match="no variable of a template"):
        prepare(write([{"question": "Q", "answer": "A", "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}]))
