import dataclasses
import json
import random
from collections import Counter

import datasets
import pytest

from hf_ext.data.prepare import dump_examples
from hf_ext.data.read import formats as readers
from hf_ext.system.errors import UserError
from tests.data.rows import advice, answers, assistant, pairs, tokens, user
from tests.tiny import WORDS


def held_out(tokenizer, prepared):
    return [answer for dataset in prepared.eval.values() for answer in answers(tokenizer, dataset)]


@pytest.mark.parametrize("max_length", [2, 3, 7, 16, 1000])
def test_text_is_split_into_windows_that_lose_nothing(max_length, write, prepare, tokenizer):
    texts = [" ".join(["red"] * n) for n in range(1, 40)]
    train = prepare(write([{"text": text} for text in texts]), max_length).train
    assert sum(train["input_ids"], []) == [i for text in texts for i in [*tokenizer(text)["input_ids"], 2]]
    assert all(
        row["labels"] == row["input_ids"] and min(2, max_length - 1) <= row["length"] <= max_length for row in train
    )


def test_a_text_file_read_in_pieces_is_one_document(write, prepare, tokenizer, monkeypatch):
    monkeypatch.setattr(readers, "TEXT_PIECE_CHARS", 500)
    text = " ".join(random.Random(0).choices([*WORDS, "\n\n"], k=2000))
    path = write(text.replace("\n", "\r\n"), "book.txt")
    assert sum(prepare(path, 32).train["input_ids"], []) == [*tokenizer(text)["input_ids"], 2]
    assert len(prepare(path, 32, eval_size=None).eval["book.txt"]) > 0


def test_long_rows_are_cut_or_dropped_and_counted(write, prepare, tokenizer):
    long = "red " * 50
    rows = [
        *pairs(2),
        {"question": "q", "answer": long},
        {"question": long, "answer": "a"},
        {"question": "q", "answer": None},
    ]
    prepared = prepare(write(rows), 30)
    assert (
        prepared.train[2]["input_ids"] == tokenizer.apply_chat_template([user("q"), assistant(long)])["input_ids"][:30]
    )
    (source,) = prepared.summary.sources
    assert (source.rows, source.examples, source.cut) == (5, 3, 1)
    assert (source.dropped, source.dropped_at) == (2, ["rows.jsonl line 4", "rows.jsonl line 5"])
    assert "1 row cut" in prepared.summary.notes[0] and "2 rows dropped" in prepared.summary.notes[1]


@pytest.mark.parametrize("streaming", [False, True])
def test_when_most_rows_lose_their_answer_the_length_that_would_do_is_named(streaming, write, prepare):
    path = write([{"question": "red " * 40, "answer": f"a{i}"} for i in range(9)])
    needed = prepare(path).summary.lengths.longest
    with pytest.raises(
        UserError, match=f"max_length 16 leaves no answer tokens in 9 of 9 examples. {needed} "
    ) as error:
        prepare(path, 16, streaming=streaming)
    assert advice(error.value) == [{"max_length": needed}]


def test_an_answer_without_a_question_is_dropped_and_shown(write, prepare):
    (source,) = prepare(write("question,answer\nq,a\n,b\nq,c\n", "a.csv")).summary.sources
    assert (source.examples, source.dropped_at) == (2, ["a.csv line 3"])


def test_data_without_answers_is_refused(write, prepare):
    with pytest.raises(UserError, match="1 of 1 rows have nothing to train on"):
        prepare(write([{"messages": [user("Q")]}]))


@pytest.mark.parametrize(
    ("rows", "eval_size", "count"),
    [(19, None, 0), (20, None, 1), (100, None, 5), (100, 0.1, 10), (100, 7, 7), (9, 0.01, 1)],
)
def test_the_held_out_size(rows, eval_size, count, write, prepare, tokenizer):
    prepared = prepare(write(pairs(rows)), eval_size=eval_size)
    held = held_out(tokenizer, prepared)
    assert len(held) == count == prepared.summary.eval_examples
    assert answers(tokenizer, prepared.train) == [f"q{i}" for i in range(rows) if f"q{i}" not in held]


def test_the_split_depends_on_the_seed_and_the_rows_alone(write, prepare, tokenizer):
    def split(rows, **keys):
        return {answer.strip() for answer in held_out(tokenizer, prepare(write(rows), eval_size=10, **keys))}

    first = split(pairs(100))
    assert first == split(pairs(100)[::-1]) == split(pairs(100), max_length=99, streaming=True)
    assert first == split(pairs(100), chat_template="alpaca")
    assert first != split(pairs(100), seed=1)


@pytest.mark.parametrize("seed", range(5))
def test_no_held_out_row_has_a_duplicate_in_training_and_none_is_lost(seed, write, prepare, tokenizer):
    rng = random.Random(seed)
    one, other = (rng.choices(pairs(30), k=60) for _ in range(2))
    prepared = prepare([write(one, "a.jsonl"), write(other, "b.jsonl")], eval_size=20, seed=seed)
    train, held = answers(tokenizer, prepared.train), held_out(tokenizer, prepared)
    assert held and not set(train) & set(held)
    assert Counter(train + held) == Counter(row["answer"] for row in one + other)
    assert prepared.summary.sources[0].duplicates == 60 - len({row["answer"] for row in one})


def test_an_eval_dataset_is_used_as_given_and_its_overlap_is_reported(write, prepare, tokenizer):
    given = write(pairs(3) + pairs(2, "e"), "held.jsonl")
    prepared = prepare(write(pairs(40)), eval_dataset=given, eval_size=None)
    assert (len(prepared.train), held_out(tokenizer, prepared)) == (40, ["q0", "q1", "q2", "e0", "e1"])
    assert prepared.summary.eval_overlap == 3 and "3 rows of eval_dataset" in prepared.summary.notes[-1]


def test_weights_repeat_or_thin_a_source_and_each_source_is_evaluated(write, prepare, tokenizer):
    sources = [{"path": write(pairs(21, tag), f"{tag}/rows.jsonl"), "weight": w} for tag, w in [("a", 2.5), ("b", 0.5)]]
    prepared = prepare(sources, eval_size=2)
    assert {name: answers(tokenizer, rows)[0][0] for name, rows in prepared.eval.items()} == {
        "rows.jsonl": "a",
        "rows.jsonl-2": "b",
    }
    copies = Counter(answers(tokenizer, prepared.train))
    assert Counter((answer[0], n) for answer, n in copies.items()) == {("a", 2): 10, ("a", 3): 10, ("b", 1): 10}


def test_subsets_are_upper_limits(write, prepare):
    paths = [write(pairs(90), "a.jsonl"), write(pairs(10, "b"), "b.jsonl")]
    for limit, sizes in [(5, (5, 5)), (1000, (80, 20))]:
        prepared = prepare(paths, eval_size=20, train_subset=limit, eval_subset=limit)
        assert (len(prepared.train), sum(map(len, prepared.eval.values()))) == sizes


def test_data_fraction_keeps_the_first_rows_of_a_seeded_shuffle(write, prepare, tokenizer):
    rows = pairs(50)
    kept = answers(tokenizer, prepare(write(rows), data_fraction=0.25, seed=3).train)
    random.Random(3).shuffle(rows)
    assert sorted(kept) == sorted(row["answer"] for row in rows[:12])


def test_the_summary_and_the_dump_agree_with_the_rows(chat_file, prepare, tmp_path):
    prepared = prepare(str(chat_file), eval_size=4)
    assert dump_examples(prepared, tmp_path / "dump.jsonl") == 44
    rows = [json.loads(line) for line in (tmp_path / "dump.jsonl").read_text().splitlines()]
    assert tokens(rows) == tokens(prepared.train)
    summary = json.loads(json.dumps(dataclasses.asdict(prepared.summary)))
    lengths = [len(row["input_ids"]) for row in rows]
    assert (summary["tokens"], summary["lengths"]["longest"]) == (sum(lengths), max(lengths))
    assert summary["trained_tokens"] == sum(label != -100 for row in rows for label in row["labels"][1:])
    below = 0
    for edge, count in summary["lengths"]["histogram"]:
        below += count
        assert below == sum(length <= edge for length in lengths)


def test_folders_and_globs_take_their_shards_in_order_and_keep_splits_apart(write, prepare, tokenizer, tmp_path):
    for name, tag in [("train-1.jsonl", "b"), ("train-0.jsonl", "a"), ("test.jsonl", "t"), (".hidden.jsonl", "h")]:
        write(pairs(1, tag), f"set [1]/{name}")
    write("About this set", "set [1]/README.txt")
    folder = str(tmp_path / "set [1]")
    prepared = prepare(folder, eval_dataset=folder)
    assert (answers(tokenizer, prepared.train), held_out(tokenizer, prepared)) == (["a0", "b0"], ["t0"])
    assert answers(tokenizer, prepare(folder + "/*.jsonl").train) == ["t0", "a0", "b0"]
    with pytest.raises(UserError, match='no files for the split "dev".*test, train'):
        prepare({"path": folder, "split": "dev"})
    with pytest.raises(UserError, match="no such file"):
        prepare(folder + "/missing.jsonl")


def test_a_save_to_disk_folder_is_read_without_its_leftovers(prepare, tokenizer, tmp_path):
    splits = {name: datasets.Dataset.from_list(pairs(2, name)) for name in ("train", "extra")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved" / "train").map(lambda row: {"answer": "mapped"})
    saved = str(tmp_path / "saved")
    for source, tag in [(saved, "train"), (saved + "/extra", "extra"), ({"path": saved, "split": "extra"}, "extra")]:
        assert answers(tokenizer, prepare(source).train) == [f"{tag}0", f"{tag}1"]


@pytest.mark.parametrize("card", [b"---\ntitle: a: b\n---\n", b"---\nJust a line\n---\n", b"caf\xe9"])
def test_a_card_that_cannot_be_read_is_named(card, write, prepare, tmp_path):
    write(pairs(1), "set/rows.jsonl")
    write(card, "set/README.md")
    with pytest.raises(UserError, match="README.md is no valid data set card"):
        prepare(str(tmp_path / "set"))
