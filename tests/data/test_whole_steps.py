"""Preference rows as TRL's trainers get them. The tokenizer's own template is the oracle."""

from collections import Counter

import pytest

from hf_ext.data.whole_steps import WholeSteps, trl_rows
from hf_ext.recipe.objectives import OBJECTIVES
from hf_ext.system.errors import UserError
from tests.data.rows import advice, answers, assistant, pairs, user

SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [user("red"), assistant("earlier"), user("Q")]
TURNS = [{"from": "human" if m["role"] == "user" else "gpt", "value": m["content"]} for m in CHAT]
GOOD, BAD = assistant("the cat"), assistant("the dog runs")
PAIRS = {
    "trl": ({"prompt": "Q", "chosen": "the cat", "rejected": "the dog runs"}, CHAT[2:]),
    "trl chats": ({"prompt": CHAT, "chosen": [GOOD], "rejected": [BAD]}, CHAT),
    "trl implicit": ({"chosen": [*CHAT, GOOD], "rejected": [*CHAT, BAD], "score_chosen": 8}, CHAT),
    "openai": ({"input": {"messages": CHAT}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, CHAT),
    "orca": (
        {"system": "Be brief.", "question": "Q", "chosen": "the cat", "rejected": "the dog runs"},
        [SYSTEM, CHAT[2]],
    ),
    "llama-factory": (
        {"conversations": TURNS}
        | {key: {"from": "gpt", "value": m["content"]} for key, m in (("chosen", GOOD), ("rejected", BAD))},
        CHAT,
    ),
    "hh": (
        {"chosen": "\n\nHuman: Q\n\nAssistant: the cat", "rejected": "\n\nHuman: Q\n\nAssistant: the dog runs"},
        CHAT[2:],
    ),
}


def expected(tokenizer, asked, answer):
    """Up to the token that ends the answer's turn."""
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
    return prompt, tokenizer.apply_chat_template([*asked, answer], return_dict=False)[len(prompt) : -1]


@pytest.mark.parametrize(("row", "asked"), PAIRS.values(), ids=PAIRS)
def test_each_form_of_pair_gives_the_templates_tokens_to_dpo_and_two_marked_rows_to_kto(
    row, asked, prepare, write, tokenizer
):
    (prompt, good), (_, bad) = (expected(tokenizer, asked, answer) for answer in (GOOD, BAD))
    dpo, kto = (list(trl_rows(prepare(write([row]), objective=n).train, OBJECTIVES[n], 0)) for n in ("dpo", "kto"))
    assert dpo == [{"prompt_ids": prompt, "chosen_ids": good, "rejected_ids": bad}]
    assert kto == [
        {"prompt_ids": prompt, "completion_ids": good, "KL_completion_ids": bad, "label": True},
        {"prompt_ids": prompt, "completion_ids": bad, "KL_completion_ids": good, "label": False},
    ]


@pytest.mark.parametrize(
    ("name", "up", "down"),
    [
        ("Thumbs", "👍🏽", "👎"),
        ("feedback", "Thumbs-up", "thumbs down"),
        ("vote", "+1", "-1"),
        ("kto_tag", "TRUE", "0"),
    ],
)
def test_a_spreadsheets_thumbs_are_marks_and_unrated_rows_are_left_out(name, up, down, prepare, write, tokenizer):
    path = write(f"Question,Answer,{name}\nQ1,good,{up}\nQ2,unrated,\nQ3,bad,{down}\n", "sheet.csv")
    data = prepare(path, objective="kto")
    assert (answers(tokenizer, data.train), data.train["desirable"][:]) == (["good", "bad"], [True, False])
    assert any("1 of 3 rows are left out" in note for note in data.summary.notes)
    with pytest.raises(UserError) as refusal:
        prepare(path)
    assert advice(refusal.value)[:2] == [{"objective": "kto"}, {"objective": "sft"}]


def test_an_odd_value_among_thumbs_neither_hides_them_nor_passes(prepare, write):
    path = write("question,answer,thumbs\nQ1,A,up\nQ2,B,down\nQ3,C,meh\n", "sheet.csv")
    with pytest.raises(UserError, match="a preference mark"):
        prepare(path)
    with pytest.raises(UserError, match='line 4: "thumbs" is "meh"'):
        prepare(path, objective="kto")


def test_pairs_that_teach_nothing_are_dropped_and_named(prepare, write):
    rows = [{"chosen": [user(f"Q{n}"), GOOD], "rejected": [user(f"Q{n}"), BAD]} for n in range(9)]
    rows[0]["rejected"], rows[1]["rejected"][0], rows[2]["rejected"][1] = (
        rows[0]["chosen"],
        user("other"),
        assistant(""),
    )
    rows[3]["chosen"][0] = rows[3]["rejected"][0] = user("red cat " * 50)
    rows[4]["rejected"][1] = assistant("dog " * 90)
    source = prepare(write(rows), max_length=40, objective="dpo").summary.sources[0]
    assert (source.examples, source.cut) == (5, 1)
    assert source.dropped_at == [f"rows.jsonl line {n}" for n in (1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("rows", "objective", "message"),
    [
        (pairs(2), "dpo", 'needs "chosen" and "rejected"'),
        (pairs(2), "kto", "needs a column of good and bad marks"),
        ([row | {"label": True} for row in pairs(2)], "kto", "all are good"),
        ([row | {"label": True} for row in pairs(2)], "dpo", '"objective": "kto"'),
        ([{"text": "red cat"}], "grpo", "needs prompts"),
    ],
)
def test_rows_that_lack_what_the_objective_needs_are_refused(rows, objective, message, prepare, write):
    with pytest.raises(UserError, match=message):
        prepare(write(rows), objective=objective)


@pytest.mark.parametrize("row", [{"prompt": "Q", "wanted": 3}, {"prompt": CHAT}, {"messages": CHAT}, {"question": "Q"}])
def test_grpo_takes_prompts_without_answers(row, prepare, write, tokenizer):
    (example,) = prepare(write([row]), objective="grpo").train
    prompt, _ = expected(tokenizer, CHAT if CHAT in row.values() else CHAT[2:], GOOD)
    assert example["input_ids"][: len(prompt)] == prompt and example["labels"][len(prompt) - 1] == -100


def test_the_objective_is_part_of_the_fingerprint(prepare, write):
    path = write([PAIRS["trl"][0]])
    assert len({prepare(path, objective=name).fingerprint for name in OBJECTIVES}) == len(OBJECTIVES)


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_a_step_has_the_same_rows_on_any_machine_and_only_kto_keeps_its_order(name, prepare, write):
    rows = [{"prompt": f"Q{n}", "chosen": "A", "rejected": "B"} for n in range(10 if name == "dpo" else 5)]
    data = prepare(write(rows), objective=name)

    def steps(ranks, accumulation, epoch=0):
        shares = [
            list(
                WholeSteps(
                    data.train,
                    4,
                    accumulation,
                    0,
                    1,
                    rank,
                    ranks,
                    epochs=data.epochs,
                    epoch=epoch,
                    objective=OBJECTIVES[name],
                    batch_of=list,
                )
            )
            for rank in range(ranks)
        ]
        flat = [place for batches in zip(*shares, strict=True) for batch in batches for place in batch]
        return [flat[start : start + 4] for start in range(0, len(flat), 4)]

    assert steps(1, 1) == steps(2, 2) == steps(1, 4) == steps(4, 1)
    assert sorted(Counter(sum(steps(1, 1), [])).values()) == [1] * 8 + [2] * 2
    assert (steps(1, 1, epoch=1) == steps(1, 1)) == (name == "kto")
