import json
import random

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_ext
from hf_ext.cli import main
from tests.commands.runs import train
from tests.runner.faults import Signal
from tests.runner.forked import assert_same_weights, flags, logged, read, run
from tests.tiny import WORDS

SCORER = """
open(__file__ + ".ran", "w").close()
def odd(prompts, completions, number, **columns):
    assert all(isinstance(text, str) for text in prompts + completions)
    return [int(n) % 2 * 3 if int(n) else None for n in number]
"""


def write_rows(path, count, seed):
    """The first word decides the label, but for a fifth of the rows."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        words = [rng.choice(WORDS[:3]), *rng.choices(WORDS[3:], k=rng.randrange(1, 6))]
        label = WORDS[3 + WORDS.index(words[0])] if number % 5 else "cat"
        rows.append({"prompt": " ".join(words), "completion": label, "number": number})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def settings(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    data = {"dataset": write_rows(folder / "a.jsonl", 200, 0), "eval_dataset": write_rows(folder / "b.jsonl", 40, 1)}
    steps = {"max_steps": 50, "examples_per_step": 16, "learning_rate": 3e-3, "lr_scheduler_type": "constant"}
    steps["lora_modules_to_save"] = ["lm_head"]
    return {"model_name_or_path": model_dir, "bf16": False, **data, **steps}


@pytest.fixture(scope="module")
def classifier(settings, tmp_path_factory):
    return train(tmp_path_factory.mktemp("classifier"), **settings)


def stock_accuracy(model, tokenizer, path):
    rows, right = [json.loads(line) for line in path.read_text().splitlines()], 0
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
        right += tokenizer.decode(answer, skip_special_tokens=True).strip() == row["completion"]
    return right / len(rows)


def evaluated(capsys, *argv):
    capsys.readouterr()
    assert main(["eval", *map(str, argv), "--json"]) == 0
    [found] = json.loads(capsys.readouterr().out).values()
    return found


def test_accuracy_equals_a_count_of_stock_generates_answers(classifier, settings, model_dir, tmp_path, capsys):
    tokenizer, held_out = AutoTokenizer.from_pretrained(model_dir), settings["eval_dataset"]
    before = stock_accuracy(AutoModelForCausalLM.from_pretrained(model_dir), tokenizer, held_out)
    after = stock_accuracy(AutoPeftModelForCausalLM.from_pretrained(classifier / "final"), tokenizer, held_out)
    metrics = read(classifier / "metrics.json")
    assert 0.5 < after < 1
    assert [metrics[key] for key in ("initial_score", "score", "scored_rows", "verdict")] == [
        before,
        after,
        40,
        "better",
    ]
    for argv in ([], ["--dataset", held_out]):
        found = evaluated(capsys, classifier, "--output", tmp_path / "answers.jsonl", *argv)
        assert (found["base"]["score"], found["trained"]["score"]) == (before, after)
        rows = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
        assert sum(row["prediction"] == row["reference"] for row in rows) / 40 == after
    page = (classifier / "report.html").read_text()
    assert page.index("Better, by the score of 40 rows") < page.index("Mistaken for") < page.index("Worst mistakes")
    assert f"| Score after training | {after} |" in (classifier / "final/README.md").read_text()


def test_a_run_made_worse_is_called_worse(classifier, settings, tmp_path, capsys):
    wrong = tmp_path / "wrong.jsonl"
    wrong.write_text(settings["dataset"].read_text().replace('"completion": "', '"completion": "hill '))
    start = {"dataset": wrong, "adapter_name_or_path": classifier / "final", "max_steps": 15}
    start["lora_modules_to_save"] = None
    metrics = read(train(tmp_path / "run", **settings | start) / "metrics.json")
    assert metrics["verdict"] == "worse" and metrics["initial_score"] > 0.5 > metrics["score"]
    assert "Verdict  Worse" in capsys.readouterr().err


def test_a_resumed_and_extended_run_keeps_its_questions_and_its_first_answers(classifier, settings, tmp_path):
    assert run(settings | {"output_dir": tmp_path, "max_steps": 30}, Signal(step=2)).status == 143
    train(tmp_path, **settings | {"max_steps": 30, "scorer": "f1"})
    train(tmp_path, **settings, extend=True)
    assert read(tmp_path / "samples.json") == read(classifier / "samples.json")


def test_two_ranks_share_the_questions(classifier, settings, tmp_path):
    run(settings | {"output_dir": tmp_path}, ranks=2).ok()
    assert read(tmp_path / "samples.json")["scores"] == read(classifier / "samples.json")["scores"]


def test_a_sharded_run_is_steered_by_fewer_rows_than_it_has_ranks(settings, tmp_path):
    keys = {"fsdp": True, "metric_for_best_model": "score", "eval_steps": 1, "eval_subset": 1, "max_steps": 2}
    run(settings | keys | {"output_dir": tmp_path}, ranks=2).ok()
    metrics = read(tmp_path / "metrics.json")
    assert (metrics["scored_rows"], metrics["score"]) == (1, logged(tmp_path, "eval_score")[metrics["final_step"]])


def test_the_score_keeps_the_best_checkpoint_and_stops_early(settings, tmp_path):
    marks = iter([0.1, 0.1, 0.2, 0.9, 0.3, 0.4, 0.1, 0.9])  # twice before training, and at the end for both models

    def scripted(completions, **columns):
        return [next(marks)] * len(completions)

    keys = settings | {"use_cpu": True, "lora_dropout": 0.1}
    steering = {"metric_for_best_model": "score", "eval_steps": 2, "early_stopping_patience": 2}
    best = hf_ext.train(**keys, **steering, output_dir=tmp_path / "best", scorer=scripted)
    assert logged(best.folder, "eval_score") == pytest.approx({0: 0.1, 2: 0.2, 4: 0.9, 6: 0.3, 8: 0.4})
    assert (best.metrics["steps"], best.metrics["final_step"], best.metrics["scorer"]) == (8, 4, "scripted()")
    assert_same_weights(best.folder / "final", train(tmp_path / "short", **keys | {"max_steps": 4}) / "final")
    with pytest.raises(hf_ext.UserError, match="scorer was"):
        hf_ext.train(**keys, **steering, output_dir=best.folder, scorer="f1")


def test_a_scorers_file_gets_the_columns_and_runs_only_when_named(settings, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(SCORER)
    scorer, ran = f"{tmp_path / 'mine.py'}:odd", tmp_path / "mine.py.ran"
    folder = train(tmp_path / "run", **settings | {"max_steps": 1}, scorer=scorer)
    assert read(folder / "metrics.json")["score"] == pytest.approx(60 / 39)
    assert str(tmp_path) not in (folder / "final/README.md").read_text()
    ran.unlink()
    assert evaluated(capsys, folder)["scores"]["scorer"] == "exact" and not ran.exists()
    assert evaluated(capsys, folder, "--scorer", scorer)["trained"]["score"] == pytest.approx(60 / 39)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"scorer": "exat"}, 'Did you mean "exact"?'),
        ({"scorer": "/none.py:f"}, "not in a file that exists"),
        ({"metric_for_best_model": "score"}, "Set eval_steps"),
    ],
)
def test_a_scorer_that_cannot_work_is_refused(keys, said, settings, tmp_path, capsys):
    assert main(["run", *flags(settings | keys | {"output_dir": tmp_path, "use_cpu": True})]) == 2
    assert said in capsys.readouterr().err


def test_plain_text_has_no_score_and_is_judged_by_its_loss(model_dir, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": f"red cat runs {i}"}) + "\n" for i in range(40)))
    keys = {"dataset": tmp_path / "a.jsonl", "eval_size": 10, "max_steps": 4, "learning_rate": 1e-2}
    metrics = read(train(tmp_path / "run", model_name_or_path=model_dir, **keys) / "metrics.json")
    assert "score" not in metrics and metrics["verdict"] == "better"
    assert len(read(tmp_path / "run/samples.json")["after"]) == 3
    assert evaluated(capsys, tmp_path / "run")["trained"]["score"] is None
