import pytest
from transformers import AutoTokenizer

from hf_ext.system.errors import UserError
from tests.data.rows import TEMPLATES, assistant, pairs, trained, user


@pytest.fixture
def base(tokenizer):
    """A base model's tokenizer: no template, and no ChatML tokens."""
    backend = tokenizer.backend_tokenizer
    plain = type(backend).from_str(backend.to_str().replace("<|im_start|>", "<s>").replace("<|im_end|>", "</s>"))
    return type(tokenizer)(tokenizer_object=plain, eos_token="</s>", pad_token="</s>")


def test_a_base_model_gets_chatml_and_its_tokens_and_both_are_saved(base, write, prepare, tmp_path):
    size = len(base)
    prepared = prepare(write(pairs(2)), tokenizer=base)
    assert (prepared.trained_special_ids, prepared.stop_token_ids) == ([size, size + 1], [size + 1])
    assert "ChatML is used" in prepared.summary.notes[0]
    base.save_pretrained(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert saved.apply_chat_template([user("q 0"), assistant("q0")])["input_ids"] == prepared.train[0]["input_ids"]


def test_plain_text_leaves_a_base_tokenizer_as_it_is(base, write, prepare):
    size = len(base)
    prepared = prepare(write([{"text": "red"}]), tokenizer=base)
    assert (len(base), base.chat_template, prepared.summary.template) == (size, None, None)


def test_alpaca_is_the_stanford_prompt(base, write, prepare):
    rows = [{"instruction": "Q", "input": "", "output": "A"}, {"instruction": "Q", "input": "I", "output": "A"}]
    train = prepare(write(rows), tokenizer=base, chat_template="alpaca").train
    assert [base.decode(row["input_ids"]) for row in train] == [
        "Below is an instruction that describes a task. Write a response that appropriately completes the request."
        "\n\n### Instruction:\nQ\n\n### Response:A</s>",
        "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
        "response that appropriately completes the request."
        "\n\n### Instruction:\nQ\n\n### Input:\nI\n\n### Response:A</s>",
    ]
    assert [trained(base, row) for row in train] == [["A</s>"]] * 2


def test_a_template_files_new_end_of_turn_becomes_one_token(base, write, prepare):
    prepared = prepare(write(pairs(1)), tokenizer=base, chat_template=str(TEMPLATES / "gemma3.jinja"))
    assert base.convert_ids_to_tokens(prepared.stop_token_ids) == ["<end_of_turn>"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("{% for m in messages %}{{ m.content }}\n{% endfor %}", "never learn to stop"), ("{% for %}", "cannot render")],
)
def test_a_template_that_cannot_teach_is_refused(text, message, write, prepare):
    with pytest.raises(UserError, match=message):
        prepare(write(pairs(1)), chat_template=write(text, "t.jinja"))
