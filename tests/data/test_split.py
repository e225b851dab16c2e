import random
from collections import Counter
from dataclasses import asdict

import pytest

from hf_ext.data.order import StepBatches
from hf_ext.data.prepare import prepare_data
from hf_ext.data.split import EarlierSplit
from hf_ext.outputs.folder import OutputFolder, RunRecord
from hf_ext.recipe.fields import DataArguments
from tests.data.rows import answers, assistant, pairs, user


def sides(tokenizer, prepared):
    return answers(tokenizer, prepared.train), [a for rows in prepared.eval.values() for a in answers(tokenizer, rows)]


@pytest.mark.parametrize("seed", range(8))
def test_no_prompt_is_on_both_sides_no_row_is_lost_and_the_size_is_near(seed, write, prepare, tokenizer):
    rng = random.Random(seed)
    prompts = [prompt for prompt in range(120) for _ in range(rng.choice([1, 1, 2, 3]))]
    rows = [{"question": f"q {prompt}", "answer": f"{prompt} {rng.randrange(2)}"} for prompt in prompts]
    rng.shuffle(rows)
    files = [write(rows[:70], "a.jsonl"), write(rows[70:], "b.jsonl")]
    train, held = sides(tokenizer, prepare(files, eval_size=24, seed=seed))
    assert sorted(train + held) == sorted(row["answer"] for row in rows)
    assert not {answer.split()[0] for answer in train} & {answer.split()[0] for answer in held}
    assert abs(len(held) - 24) <= 3


def test_the_new_rows_of_a_second_version_are_as_likely_to_be_held_out_as_the_old(write, prepare, tokenizer):
    files = [write(pairs(200), "v1.jsonl"), write(pairs(200) + pairs(15, "new"), "v2.jsonl")]
    held = [a for seed in range(30) for a in set(sides(tokenizer, prepare(files, eval_size=None, seed=seed))[1])]
    assert sum(answer.startswith("new") for answer in held) / len(held) == pytest.approx(15 / 215, abs=0.05)


def test_two_prompts_are_both_trained_and_a_line_says_why(write, prepare):
    prepared = prepare(write(pairs(2) * 100), eval_size=None)
    assert len(prepared.train) == 200 and not prepared.eval
    assert any("only 2 distinct prompts" in note for note in prepared.summary.notes)


@pytest.mark.parametrize("seed", range(4))
def test_each_label_has_its_share_and_a_rare_one_stays_in_training(seed, write, prepare, tokenizer):
    labels = ["common"] * 239 + ["less"] * 120 + ["few"] * 40 + ["once"]
    rows = [{"question": f"ticket {i}", "answer": label} for i, label in enumerate(labels)]
    held = sides(tokenizer, prepare(write(rows), eval_size=0.1, seed=seed))[1]
    assert Counter(held) == {"common": 24, "less": 12, "few": 4}


def test_chats_that_all_open_alike_are_still_held_out(write, prepare):
    turns = [[user("Hi"), assistant("Hello"), user(f"q {i // 2}"), assistant(f"a {i}")] for i in range(200)]
    assert prepare(write([{"messages": m} for m in turns]), eval_size=10).summary.eval_examples == 10


def test_a_chat_and_its_continuation_are_on_one_side(write, prepare, tokenizer):
    chats = [[user(f"q {i}"), assistant(f"{i} "), user("more"), assistant("yes")] for i in range(50)]
    train, held = sides(tokenizer, prepare(write([{"messages": m[:n]} for m in chats for n in (2, 4)]), eval_size=10))
    opening = [{int("".join(filter(str.isdigit, answer))) for answer in side} for side in (train, held)]
    assert len(held) == 10 and not opening[0] & opening[1]


def test_a_stream_leaves_a_held_out_prompt_out_of_its_later_rows(write, prepare, tokenizer, monkeypatch):
    monkeypatch.setattr("hf_ext.data.prepare.STREAM_HEAD", 40)
    rows = [{"question": f"q {i % 40}", "answer": f"{i % 40} {i}"} for i in range(120)]
    train, held = sides(tokenizer, prepare(write(rows), eval_size=5, streaming=True))
    assert len(train) == 105 and not {answer.split()[0] for answer in train} & {answer.split()[0] for answer in held}


def test_weighted_sources_are_drawn_anew_each_epoch_and_a_resumed_epoch_is_the_same(write, prepare, tokenizer):
    sources = [{"path": write(pairs(20, t), f"{t}.jsonl"), "weight": w} for t, w in [("a", 0.7), ("b", 0.3)]]
    prepared = prepare(sources, eval_size=4)

    def epoch(number, skip=0):
        batches = StepBatches(prepared.train, 1, 1, 0, 0, epochs=prepared.epochs).skip(skip)
        batches.set_epoch(number)
        return answers(tokenizer, [{key: value[0].tolist() for key, value in batch.items()} for batch in batches])

    epochs = [epoch(number) for number in range(20)]
    assert all(Counter(answer[0] for answer in set(each)) == {"a": 13, "b": 5} for each in epochs)
    assert len({frozenset(each) for each in epochs}) == 20
    seen, held = set().union(*epochs), set(sides(tokenizer, prepared)[1])
    assert len(seen) == 36 and not seen & held
    assert epoch(7, skip=5) == epochs[7][5:]


@pytest.mark.parametrize("prompts, each, held", [(10, 3, 3), (9, 8, 8), (1, 60, 3), (3, 100, 0)])
def test_few_prompts_with_many_answers_hold_out_what_they_can(prompts, each, held, write, prepare):
    rows = [{"question": f"q {i % prompts}", "answer": f"a {i}"} for i in range(prompts * each)]
    assert prepare(write(rows), eval_size=None).summary.eval_examples == held


def test_inherited_rows_bring_their_prompts_and_a_new_source_gets_its_own(write, tokenizer, tmp_path):
    def held_out(files, earlier=None):
        data = DataArguments(dataset=files, eval_size=0.1)
        return prepare_data(data, tokenizer, max_length=99, seed=len(files), cache_dir=str(tmp_path), earlier=earlier)

    first = held_out([write(pairs(40))])
    run = OutputFolder(tmp_path / "first")
    run.write_run(RunRecord(run_id="first", name="first", data_fingerprint="", data=asdict(first.summary)))
    again = [{**row, "answer": f"{row['answer']} too"} for row in pairs(40)]
    files = [write(pairs(40) + again, "more.jsonl"), write(pairs(400, "new"), "new.jsonl")]
    second = held_out(files, EarlierSplit(run, own=False))
    before = sides(tokenizer, first)[1]
    assert sorted(answers(tokenizer, second.eval["more.jsonl"])) == sorted([*before, *(f"{a} too" for a in before)])
    assert len(second.eval["new.jsonl"]) == pytest.approx(40, abs=2)
