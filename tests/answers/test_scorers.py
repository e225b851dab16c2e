import math
import random

import pytest

from hf_ext.answers.exam import PASS, WRITTEN, Exam, Reply, affordable
from hf_ext.answers.results import interval, results
from hf_ext.answers.scorers import SCORERS, choose_scorer
from hf_ext.data.questions import Question
from hf_ext.recipe.values import SCORER_NAMES
from hf_ext.report.verdict import change, judge, overfitting
from tests.tiny import tiny_tokenizer

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": [2]}}\n</tool_call>'
TAGS = "<tool_call>\n<function=add>\n<parameter=a>\n{}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("scorer", "answer", "reference", "mark"),
    [
        ("exact", " World\n", "World", 1),
        ("exact", "World news", "World", 0),
        ("json", '```json\n{"b":1.0, "a":null}\n```', '{"a": null, "b": 1}', 1),
        ("json", '{"a": 1}', '{"a": true}', 0),
        ("json", '{"a": 1} and more', '{"a": 1}', 0),
        ("json", "[" * 10_000, "[]", 0),
        ("tool_calls", 'Sure. {"name": "add", "parameters": {"b": [2], "a": 1}}', CALL, 1),
        ("tool_calls", CALL.replace("2", "3"), CALL, 0),
        ("tool_calls", CALL * 2, CALL, 0),
        ("tool_calls", "Hello", "Hi there", 1),
        ("tool_calls", "<tool_call>{broken", "Hi there", 0),
        ("tool_calls", TAGS.format(1).replace("\n", ""), TAGS.format(1), 1),
        ("tool_calls", TAGS.format(2), TAGS.format(1), 0),
        ("tool_calls", "[TOOL_CALLS]sub[ARGS]{}", "[TOOL_CALLS]add[ARGS]{}", 0),
        ("number", "3 + 4 is 7, so $1,200.00.", "x\n#### 1200", 1),
        ("number", r"\boxed{\frac{1}{2}} in 3 steps", ".5", 1),
        ("number", "10-5", "-5", 0),
        ("number", "答案是-5。", "-5", 1),
        ("number", "none", "0", 0),
        ("number", "#### Step 2\nSo 41", "#### Step 2\nSo 42", 0),
        ("f1", "The cat, sat!", "the cat", 0.8),
        ("f1", "我喜欢猫。", "我喜欢狗", 0.75),
        ("f1", "नमस्ते दुनिया", "नमस्ते दोस्त", 0.5),
        ("f1", "", "cat", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_scorer_marks_an_answer(scorer, answer, reference, mark):
    assert SCORERS[scorer](answer, reference) == pytest.approx(mark)


def test_the_scorer_is_chosen_from_the_answers():
    cases = [["3", "5"], ['{"a": 1}', "[]"], [CALL, "Hi", "Bye"], ["So 4.", "#### 72"], ["In 1999 it was.", "No."]]
    assert [choose_scorer(answers, ["3", "5"]) for answers in cases] == list(SCORERS) == list(SCORER_NAMES)


def marked(scorer, pairs, labels=None, prompt="red"):
    tokenizer = tiny_tokenizer()
    questions = [Question("", tokenizer.encode(prompt), reference, 1) for _, reference in pairs]
    replies = [Reply(answer, False) for answer, _ in pairs]
    return results(Exam(questions, 9, scorer, tokenizer, []), labels, {"trained": replies})


def test_labels_get_a_line_each_their_confusions_and_the_majoritys_score():
    found = marked("exact", [("a", "a"), ("a", "b"), ("b", "b"), ("?", "b")], ["a", "b"])
    assert found["majority"] == {"label": "a", "score": 0.25}
    assert found["trained"]["labels"]["a"] == {"rows": 1, "score": 1, "precision": 0.5}
    assert found["trained"]["confusions"] == [["b", "a", 1], ["b", "(no known label)", 1]]


def test_json_gets_its_validity_and_each_field():
    wanted = '{"a": 1, "b": null}'
    parts = marked("json", [(wanted, wanted), ('{"a": 1}', wanted), ("[]", wanted), ("{", wanted)])["trained"]["parts"]
    assert {name: part["score"] for name, part in parts.items()} == {"(valid JSON)": 0.75, "a": 0.5, "b": 0.25}


def test_reasoning_is_not_the_answer():
    pairs = [("<think>3</think>7", "<think>4</think> 7"), ("<think>so 7", "7"), ("<think>7</think>no idea", "7")]
    assert marked("number", pairs)["trained"]["marks"] == [1, 0, 0]
    assert marked("number", [("so 7", "7"), ("3</think>7", "7")], prompt="<think>\n")["trained"]["marks"] == [0, 1]


def test_the_interval_is_wilsons():
    assert interval([1.0] * 81 + [0.0] * 182) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert interval([0.0] * 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_a_change_is_claimed_only_where_an_exact_sign_test_allows():
    for up in range(25):
        for down in range(up + 1):
            chance = 2 * sum(math.comb(up + down, k) for k in range(down + 1)) / 2 ** (up + down)
            before, after = [0] * up + [1] * (down + 9), [1] * up + [0] * down + [1] * 9
            assert change(before, after) == -change(after, before)
            assert change(before, after) == (chance < 0.05) or 0.04 < chance < 0.05


def test_a_verdict_without_a_change_goes_by_the_rows_and_advises():
    def verdict(rows):
        side = {"marks": [0] * rows, "rows": rows, "cut": rows, "score": 0}
        return judge({"base": side, "trained": side}, [2.0] * rows, [1.0] * rows)

    assert (verdict(29)["word"], verdict(30)["word"]) == ("too few rows to tell", "no clear change")
    assert "30 of 30 answers never stopped" in verdict(30)["advice"][0]
    assert "after step 5" in overfitting([(0, 3), (5, 1), (9, 2)], 2)[0] and not overfitting([(0, 3), (9, 2)], 2)


def test_the_sample_is_seeded_and_grows_with_its_budget():
    rng = random.Random(0)
    questions = [Question("", [i] * rng.randrange(20, 200), "", rng.randrange(1, 60)) for i in range(500)]
    exam = Exam(questions, 0, "f1", None, [])
    for budget in (5_000, 50_000):
        taken = affordable(exam, budget, 1)
        cost = sum(len(each.ids) + WRITTEN * taken.limit for each in taken.questions) + PASS * taken.limit
        assert budget * 0.9 < cost <= budget and taken == affordable(exam, budget, 1) != affordable(exam, budget, 2)
    tiny = affordable(exam, 100, 1)
    assert (len(tiny.questions), tiny.limit, tiny.scorer) == (3, 6, None)


@pytest.mark.parametrize("reference", ["1992-08-01", "9:30", "AB-12", "3,5", "1e-5", "SELECT a FROM t WHERE id = 5"])
def test_what_only_ends_in_digits_is_not_scored_by_them(reference):
    assert choose_scorer([reference], None) == ("f1" if " " in reference else "exact")


@pytest.mark.parametrize("scorer, scored", [("exact", {1, 9}), ("tool_calls", None)])
def test_a_short_run_never_scores_the_short_answers_alone(scorer, scored):
    questions = [Question("rows", [row], "answer", 9 if row % 5 < 2 else 1) for row in range(50)]
    exam = affordable(Exam(questions, 15, scorer, None, []), budget=0, seed=0)
    assert (exam.scorer and {question.length for question in exam.questions}) == scored
