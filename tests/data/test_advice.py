"""Whatever is refused comes with lines for the recipe, and each of them works as it is printed."""

import json

import pytest

from hf_ext.data.prepare import prepare_data
from hf_ext.recipe.load import load_recipe
from hf_ext.system.errors import UserError
from tests.data.rows import TEMPLATES, advice, answers, assistant, pairs, trained, user

PASSAGE, CHAT = "A shelf holds nine red jars.", [user("Q"), assistant("A")]
TURNS = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "EARLIER"}, {"from": "human", "value": "No."}]
THINKING = "<think>\nR\n</think>\n\nA"


@pytest.fixture
def run(write, tokenizer, tmp_path):
    def run(**keys):
        recipe = write(json.dumps({"model_name_or_path": "org/model", "eval_size": 0, **keys}), "recipe.json")
        data = load_recipe([recipe]).data
        return prepare_data(data, tokenizer, max_length=2048, seed=0, cache_dir=str(tmp_path / ".cache"))

    return run


@pytest.fixture
def advised(run):
    """The data as each of the refusal's lines prepares it, the first line first."""

    def advised(**keys):
        with pytest.raises(UserError) as refusal:
            run(**keys)
        assert advice(refusal.value), refusal.value
        return [run(**keys | line) for line in advice(refusal.value)]

    return advised


def asked(tokenizer, row):
    return tokenizer.decode(row["input_ids"]).rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"text": "T", "label": "good"}, "T", "good"),
        ({"text": "T", "label": 0, "label_name": "bad"}, "T", "bad"),
        ({"text": PASSAGE, "summary": "Jars."}, PASSAGE, "Jars."),
        ({"title": "T", "description": "D", "label_int": 1, "label": "World"}, "title: T\ndescription: D", "World"),
        ({"Type": "x", "Question": "Q", "Best Answer": "A", "Incorrect Answers": "B", "Source": "s"}, "Q", "A"),
        ({"body": "B", "question": "Q", "answer": 5}, "body: B\nquestion: Q", "5"),
        ({"setting": PASSAGE, "question": "Q", "answer": "A"}, f"setting: {PASSAGE}\nquestion: Q", "A"),
        ({"question": "Q", "choices": ["x", "y"], "answer": 1}, "question: Q\nchoices: x\ny", "1"),
        ({"question": "Q", "reasoning": "R", "answer": "A"}, "Q", THINKING),
        ({"Question": "Q", "Complex_CoT": "Q? A", "Response": "A"}, "Q", "<think>\nQ? A\n</think>\n\nA"),
        ({"question": "Q", "options": ["x"], "rationale": "R", "correct": "A"}, "question: Q\noptions: x", THINKING),
        ({"context": "C", "question": "Q", "answers": {"text": ["A", "B"]}}, "context: C\nquestion: Q", "A"),
        ({"version": 1, "cards": [{"question": "Q", "answer": "A"}]}, "Q", "A"),
        ({"data": [{"question": "Q", "passage": "P", "answer": "A"}]}, "passage: P\nquestion: Q", "A"),
        ({"passage": "P", "data": [{"question": "Q", "answer": "A"}]}, "passage: P\nquestion: Q", "A"),
        ({"source": "web", "tweet": PASSAGE, "target": 1}, PASSAGE, "1"),
        (
            {"data": [{"paragraphs": [{"context": "C", "qas": [{"question": "Q", "answers": [{"text": "A"}]}]}]}]},
            "context: C\nquestion: Q",
            "A",
        ),
        ({"instruction": "Q", "output": {"a": [1]}}, "Q", '{"a": [1]}'),
        ({"id": 1, "note_text": PASSAGE, "dialogue": f"A: {PASSAGE}"}, f"A: {PASSAGE}", PASSAGE),
        ({"original": PASSAGE, "slang": f"{PASSAGE}!", "id": 1}, PASSAGE, f"{PASSAGE}!"),
        ({"question": "Q", "is_impossible": False, "answers": [{"text": "A"}]}, "Q", "A"),
        ({"question": "Q", "A": "x", "B": 7, "answer": "B"}, "question: Q\nA: x\nB: 7", "B"),
        ({"transcript": PASSAGE, "notes": f"{PASSAGE}!"}, PASSAGE, f"{PASSAGE}!"),
        ({"incorrect": f"{PASSAGE}!", "corrected": PASSAGE}, f"{PASSAGE}!", PASSAGE),
        ({"translation": {"de": "D", "en": "E"}}, "D", "E"),
        ({"messages": [*CHAT, user("Q2")], "answer": "A2"}, "Q2", "A2"),
        ({"messages": CHAT, "image": "1.png"}, "Q", "A"),
        ({"question": "Q", "answer": "A", "scan": {"bytes": "x", "path": None}}, "Q", "A"),
        ({"messages": [{**user("Q"), "images": ["1.png"]}, assistant("A")]}, "Q", "A"),
        ({"messages": [user("Q"), assistant("A", skip=False)]}, "Q", "A"),
        ({"conversations": TURNS, "chosen": {"from": "gpt", "value": "A"}, "rejected": TURNS[1]}, "No.", "A"),
        (
            {"input": {"messages": CHAT[:1]}, "preferred_output": CHAT[1:], "non_preferred_output": [assistant("B")]},
            "Q",
            "A",
        ),
        ({"prompt": "Q", "chosen": CHAT, "rejected": [user("Q"), assistant("B")], "messages": CHAT}, "Q", "A"),
        ({"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"}, "Q", "A"),
    ],
)
def test_the_first_line_advised_trains_what_the_rows_mean(row, prompt, answer, write, advised, tokenizer):
    first, *_ = advised(dataset=write([row]))
    assert (asked(tokenizer, first.train[0]), answers(tokenizer, first.train)) == (prompt, [answer])


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Q", "context": "", "response": "A", "category": "open_qa"},
        {"instruction": "Q", "input": "", "output": "A", "text": "Below is a task to be done. Q Response: A"},
        {"id": "t0.1", "system_prompt": "", "question": "Q", "response": "A"},
        {"prompt": "Q", "prompt_id": "0", "messages": CHAT, "images": []},
        {"query": "Q", "response": "A", "original_question": PASSAGE, "type": "x"},
        {"problem": "Q", "solution": "A", "answer": "1", "level": 1},
        {"inputs": "Q", "targets": "A"},
        {"original": "Q", "translated": "A", "terms": ["A"]},
        {"dialog": CHAT},
        {"source": "Q", "target": "A"},
        {"Dialogue": "Q", "Summary": "A"},
        {"messages": [{"role": "customer", "content": "Q"}, {"role": "agent", "content": "A"}]},
    ],
)
def test_published_columns_that_are_no_part_of_the_task_need_no_key(row, write, run, tokenizer):
    train = run(dataset=write([row | {"id": index} for index in range(2)])).train
    assert (asked(tokenizer, train[0]), answers(tokenizer, train)) == ("Q", ["A", "A"])


def test_rows_inside_one_object_need_no_key(write, run, tokenizer):
    prepared = run(dataset=write([{"version": 1, "data": [*pairs(2), {"question": "Q", "answer": ""}]}]))
    assert answers(tokenizer, prepared.train) == ["q0", "q1"] and 'without "version"' in prepared.summary.notes[0]
    assert prepared.summary.sources[0].dropped_at == ["rows.jsonl line 1, entry 3"]
    chat = [{"role": "user", "text": "Q"}, {"role": "assistant", "text": "A"}]
    assert answers(tokenizer, run(dataset=write([{"data": chat}])).train) == ["A"]
    nested = {"prompt": "data.answer", "completion": "data.question"}
    assert answers(tokenizer, run(dataset=write([{"data": pairs(1)}]), columns=nested).train) == ["q 0"]


@pytest.mark.parametrize("rows", [[{"train": pairs(1), "test": pairs(1)}], [{"data": pairs(2)}] * 2])
def test_lists_that_may_be_splits_or_chats_are_not_taken_for_rows(rows, write, run):
    with pytest.raises(UserError, match="make no known shape"):
        run(dataset=write(rows))


def test_unknown_roles_are_never_advised_as_labels(write, run):
    chat = [{"role": role, "content": PASSAGE} for role in ("Ann", "Bob")]
    with pytest.raises(UserError) as refusal:
        run(dataset=write([{"id": 1, "talks": [{"turns": chat}]}]))
    assert advice(refusal.value) == [{"columns": {"messages": "talks.turns"}}]


def test_sentences_beside_a_text_may_be_more_of_it(write, advised, tokenizer):
    _, joined, alone = advised(dataset=write([{"text": "T", "blurb": PASSAGE}]))
    assert trained(tokenizer, joined.train[0])[0].startswith(f"text: T\nblurb: {PASSAGE}")
    assert PASSAGE not in trained(tokenizer, alone.train[0])[0]


def test_labels_under_any_name_are_told_from_a_corpus_with_metadata(write, run, advised, tokenizer):
    rows = [{"text": f"{PASSAGE} {i}", "language": "ab"[i % 2], "url": f"u{i}"} for i in range(8)]
    assert run(dataset=write(rows)).summary.sources[0].shape == "text"
    first, _ = advised(dataset=write([row | {"mood": "xy"[i % 2]} for i, row in enumerate(rows)]))
    assert answers(tokenizer, first.train) == list("xy" * 4)


@pytest.mark.parametrize("keys", [{}, {"dataset_format": "messages"}], ids=str)
@pytest.mark.parametrize(("yes", "no"), [(True, False), (1, 0), ("TRUE", "false")])
def test_answers_marked_false_are_trained_only_if_columns_says_so(yes, no, keys, write, advised, tokenizer):
    chats = [([*CHAT, user("Q"), assistant("GOOD")], yes), *[([user("Q"), assistant("BAD")], no)] * 3]
    kto, sft, every = advised(dataset=write([{"messages": chat, "label": mark} for chat, mark in chats]), **keys)
    assert answers(tokenizer, sft.train) == ["GOOD"] and "3 of 4 rows are left out" in sft.summary.notes[0]
    assert list(kto.train["desirable"]) == [True, False, False, False]
    assert len(every.train) == 4 and every.fingerprint != sft.fingerprint


@pytest.mark.parametrize("keys", [{}, {"objective": "sft"}], ids=str)
def test_marks_under_an_unusual_name_are_never_taken_for_a_preference(keys, write, advised, tokenizer):
    path = write([{"question": "Q", "answer": str(toxic), "toxic": toxic} for toxic in (False, True)])
    first, *_, last = (answers(tokenizer, each.train) for each in advised(dataset=path, **keys))
    assert (first, last) == (["False", "True"], ["True"])


def test_guessed_columns_do_not_hide_a_preference_mark(write, run, advised, tokenizer):
    path = write([{"customer": "Q", "reply": f"{PASSAGE} {liked}", "liked": liked} for liked in (True, False)])
    (guessed,) = advised(dataset=path, objective="sft")
    assert answers(tokenizer, guessed.train) == [f"{PASSAGE} True"]


@pytest.mark.parametrize("in_another_file", [False, True])
@pytest.mark.parametrize(
    ("late", "shown"),
    [({"passage": "P"}, "passage: P"), ({"reasoning": "R"}, "<think>\nR"), ({"label": False}, "q299")],
)
def test_a_late_column_stops_the_run_as_an_early_one_does(late, shown, in_another_file, write, advised, tokenizer):
    last = [{"question": "Q", "answer": "A", **late}]
    path = write(pairs(300) + ([] if in_another_file else last), "data/a.jsonl")
    if in_another_file:
        write(last, "data/b.jsonl")
    first, _ = advised(dataset=path.removesuffix("a.jsonl"), objective="sft")
    assert shown in tokenizer.decode(first.train[-1]["input_ids"])


def test_a_late_column_of_no_importance_is_named(write, run):
    path = write([*pairs(300), {"question": "Q", "answer": "A", "id": 7}])
    for _ in ("prepared", "from the cache"):
        assert run(dataset=path).summary.notes == ['rows.jsonl: read without "id", first seen in rows.jsonl line 301.']


def test_a_templates_column_with_no_values_is_named(write, run):
    notes = run(dataset=write("a,b,answer\nA,,L\n", "t.csv"), prompt_template="{a} {b}").summary.notes
    assert notes == ['t.csv: the recipe uses "b", which is empty in the first rows.']


@pytest.mark.parametrize("key", ["dataset", "eval_dataset"])
def test_advice_for_one_source_leaves_the_others_alone(key, write, advised, tokenizer):
    good, labels = write(pairs(1)), write("text,label\nT,L\n", "labels.csv")
    first, _ = advised(**{"dataset": good, "eval_size": None} | {key: [write(pairs(1), "more.jsonl"), labels]})
    rows = first.train if key == "dataset" else [row for source in first.eval.values() for row in source]
    assert answers(tokenizer, rows) == ["q0", "L"]


@pytest.mark.parametrize(
    "keys", [{"prompt_template": "{review}"}, {"dataset_format": "messages"}, {"prompt_template": "${review}"}], ids=str
)
def test_advice_fits_the_keys_that_are_set(keys, write, advised, tokenizer):
    answer = "answer" if "$" in str(keys) else "label"
    (first,) = advised(dataset=write([{"review": "R", answer: "L"}]), **keys)
    assert (asked(tokenizer, first.train[0]), answers(tokenizer, first.train)) == ("R", ["L"])


@pytest.mark.parametrize(
    ("name", "chat"),
    [
        ("deepseek_r1_distill", CHAT),
        ("deepseek_r1_distill", [user("Q"), assistant(THINKING)]),
        ("deepseek_r1_distill", [user("Q"), assistant("A", reasoning_content="R")]),
        ("qwen3_thinking_2507", CHAT * 2),
        ("qwen3_5_think", CHAT * 2),
        ("qwen3_5_nothink", [user("Q"), assistant("A", reasoning_content="R")] * 2),
    ],
)
def test_after_the_advice_an_answer_follows_the_prompt_of_generation(name, chat, write, run, tokenizer):
    keys = {"dataset": write([{"messages": chat}]), "chat_template": name}
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    with pytest.raises(UserError, match="line 1: the chat template cannot") as refusal:
        run(**keys)
    assert "train_on" not in advice(refusal.value)[0]
    for line in advice(refusal.value):
        prepared = run(**keys | line)
        row, kwargs = prepared.train[0], prepared.summary.prompting.chat_template_kwargs
        assert (TEMPLATES / f"{(keys | line)['chat_template']}.jinja").read_text() == tokenizer.chat_template
        assert (keys | line)["chat_template"][:5] == name[:5]
        assert len(trained(tokenizer, row)) == (1 if "train_on" in line else len(chat) // 2)
        before = chat[:-1] if "train_on" in line else chat[:1]
        prompt = tokenizer.apply_chat_template(before, add_generation_prompt=True, tokenize=False, **kwargs)
        assert tokenizer.decode(row["input_ids"]).startswith(prompt + trained(tokenizer, row)[0])


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_5_nothink", "qwen3_8", "nemotron_3_nano"])
def test_an_unset_thinking_switch_follows_each_rows_reasoning(name, write, run, tokenizer):
    tokenizer.add_tokens(["\n\n"])  # As in Qwen's vocabulary.
    chats = [CHAT, [user("Q"), assistant("A", reasoning_content="R")]]
    both = run(dataset=write([{"messages": chat} for chat in chats], "both.jsonl"), chat_template=name)
    for chat, row in zip(chats, both.train, strict=True):
        kwargs = run(dataset=write([{"messages": chat}]), chat_template=name).summary.prompting.chat_template_kwargs
        given = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, **kwargs)["input_ids"]
        assert row["input_ids"][: len(given)] == given and row["labels"].index(row["input_ids"][len(given)]) == len(
            given
        )
        assert trained(tokenizer, row)[0].startswith("A" if chat is CHAT else "R")


def test_reasoning_goes_between_the_tags_of_a_template_that_has_no_field_for_it(write, run, tokenizer):
    path = write([{"messages": [user("Q"), assistant("A", reasoning_content="R")]}])
    assert answers(tokenizer, run(dataset=path, chat_template="smollm3").train) == [THINKING]
    with pytest.raises(UserError, match="cannot show the reasoning"):
        run(dataset=path, chat_template="smollm3", chat_template_kwargs={"enable_thinking": False})


def test_advice_for_rows_with_and_without_reasoning_does_not_go_in_circles(write, run, tokenizer):
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    path = write([{"messages": [user("Q"), assistant(answer)]} for answer in (THINKING, "A")])
    keys = {"dataset": path, "chat_template": "deepseek_r1_distill"}
    for _ in range(2):
        with pytest.raises(UserError) as refusal:
            run(**keys)
        keys |= advice(refusal.value)[0]
    assert len(run(**keys).train) == 2
