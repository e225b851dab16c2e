import csv
import io
import json
import shutil

import openpyxl
import pandas as pd
import pytest
import torch

import hf_ext
from hf_ext.answers import predict as predicting
from hf_ext.answers.folding import folded
from hf_ext.cli import main
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.trained import load_to_answer
from tests.commands.runs import ANSWERS, learned
from tests.export.finished import finished_run, logits_of

__all__ = ["learned"]

NOTES = ["007", 'NA, "é"\n\tline', "=1+1", "1.50"]
ROWS = [{"note": note, "Question": question} for note, question in zip(NOTES, [*ANSWERS, "red cat"], strict=True)]
LABELLED = [row | {"prediction": ANSWERS[row["Question"]]} for row in ROWS]
AS_TEXT = {"dtype": str, "keep_default_na": False}
READERS = {
    ".csv": lambda path: pd.read_csv(path, **AS_TEXT),
    ".tsv": lambda path: pd.read_csv(path, sep="\t", **AS_TEXT),
    ".jsonl": lambda path: pd.read_json(path, lines=True, dtype=False),
    ".json": lambda path: pd.read_json(path, dtype=False),
    ".parquet": pd.read_parquet,
    ".xlsx": lambda path: pd.read_excel(path, engine="openpyxl", **AS_TEXT),
}


def predict(run, dataset, output, *flags):
    return main(["predict", str(run), "--dataset", str(dataset), "--output", str(output), *flags])


def written(folder, rows):
    (folder / "in.json").write_text(json.dumps(rows))
    return folder / "in.json"


def labelled(run, folder, rows, *flags):
    assert predict(run, written(folder, rows), folder / "out.json", *flags) == 0
    return json.loads((folder / "out.json").read_text())


@pytest.fixture
def relabelled(learned, tmp_path):
    """The run, as a classifier that knows all but one of its answers."""
    run = OutputFolder(shutil.copytree(learned, tmp_path / "run"))
    run.update_run(data=run.read_run().data | {"labels": list(ANSWERS.values())[1:]})
    return run.path


@pytest.mark.parametrize("suffix", READERS)
def test_each_format_keeps_the_rows_and_an_earlier_prediction(suffix, learned, tmp_path):
    first, second = tmp_path / f"first{suffix}", tmp_path / f"second{suffix}"
    assert predict(learned, written(tmp_path, ROWS), first) == predict(learned, first, second) == 0
    found = READERS[suffix](second).filter(regex="note|Question|prediction").to_dict("records")
    assert found == [row | {"prediction_2": row["prediction"]} for row in LABELLED]
    assert not list(tmp_path.glob(".*"))


def test_a_source_names_its_encoding_or_its_sheet(learned, tmp_path):
    frame = pd.DataFrame(ROWS).replace("=1+1", "2")
    (tmp_path / "in.csv").write_text("New tickets\n" + frame.to_csv(index=False), "cp1252")
    with pd.ExcelWriter(tmp_path / "in.xlsx") as book:
        frame[:1].to_excel(book, sheet_name="old", index=False)
        frame.to_excel(book, sheet_name="new", index=False)
    for name, key in [("in.csv", {"encoding": "cp1252"}), ("in.xlsx", {"sheet": "new"})]:
        assert predict(learned, tmp_path / name, tmp_path / "out.json") == 2
        assert predict(learned, json.dumps({"path": str(tmp_path / name), **key}), tmp_path / "out.json") == 0
        assert pd.read_json(tmp_path / "out.json", dtype=False)[list(frame)].values.tolist() == frame.values.tolist()


def test_a_row_that_cannot_be_answered_is_kept_and_reported(learned, tmp_path, capsys):
    rows = labelled(learned, tmp_path, [{"Question": " cat" * 3000}, {"Question": "blue dog"}, {"other": "cat"}])
    assert [row["prediction"] for row in rows] == [None, "runs", None]
    assert "the model takes 2,048" in rows[0]["prediction_error"] and rows[2]["other"] == "cat"
    assert "Answered 1 of 3 rows" in capsys.readouterr().err


def test_a_classifier_gets_its_answers_probability_and_a_count_of_unknown_labels(relabelled, tmp_path, capsys):
    rows = labelled(relabelled, tmp_path, ROWS)
    assert "no known label: 2." in capsys.readouterr().err
    model, tokenizer = hf_ext.load(relabelled).model()
    prompt = tokenizer.encode("<|im_start|>user\nblue dog<|im_end|>\n<|im_start|>assistant\n")
    answer = tokenizer.encode("runs<|im_end|>")
    odds = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 :].softmax(-1)
    assert rows[1]["confidence"] == pytest.approx(odds[range(len(answer)), answer].prod().item(), abs=1e-4)


@pytest.mark.parametrize(("flags", "asked_again"), [([], 2), (["--max_new_tokens", "100"], 3)])
def test_a_resume_asks_only_what_is_unanswered(flags, asked_again, learned, tmp_path, monkeypatch):
    generate, asked = predicting.generate, []

    def interrupted(model, prompts, limit, on_answer, **options):
        def then_stop(*answer):
            on_answer(*answer)
            if len(asked) == 1:
                raise KeyboardInterrupt

        asked.append(len(prompts))
        return generate(model, prompts, limit, on_answer=then_stop, **options)

    monkeypatch.setattr(predicting, "generate", interrupted)
    assert predict(learned, written(tmp_path, ROWS), tmp_path / "out.json") == 130
    assert not (tmp_path / "out.json").exists()
    with (tmp_path / ".out.json.answers").open("a") as journal:
        journal.write('\n["cut short by a ki')
    rows = labelled(learned, tmp_path, ROWS[::-1], *flags)
    assert [row["prediction"] for row in rows] == [row["prediction"] for row in LABELLED[::-1]]
    assert asked == [3, asked_again]


def test_a_bad_output_is_refused_and_the_data_stays(learned, tmp_path, capsys):
    data = written(tmp_path, [{"Question": "cat", "note": "x" * 40_000}])
    before = data.read_bytes()
    for output, words in [
        (data, "would replace the data"),
        (learned / "run.json", "a name that the run"),
        (tmp_path / "out.xls", "must end in"),
        (tmp_path / "out.xlsx", "32,767 characters"),
    ]:
        assert predict(learned, data, output) == 2 and words in capsys.readouterr().err
    assert data.read_bytes() == before and list(tmp_path.iterdir()) == [data]


def test_a_prediction_is_never_a_formula_and_a_number_keeps_its_spelling(learned, tmp_path, monkeypatch):
    texts = ["=A1", "+A1", "-1", "@x", "a=b\x07_x0041_"]
    lines = [f'{{"Question": "cat {number}", "price": 1.50}}\n' for number in range(len(texts))]
    (tmp_path / "in.jsonl").write_text("".join(lines))
    for name in ("out.csv", "out.xlsx", "out.jsonl"):
        decoded = iter(texts)
        monkeypatch.setattr("transformers.PreTrainedTokenizerFast.decode", lambda *_, it=decoded, **__: next(it))
        assert predict(learned, tmp_path / "in.jsonl", tmp_path / name, "--max_new_tokens", "1") == 0
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text())))
    assert [row["prediction"] for row in rows] == ["'=A1", "'+A1", "-1", "'@x", texts[-1]]
    assert {cell.data_type for cell in openpyxl.load_workbook(tmp_path / "out.xlsx").active["C"]} == {"s"}
    assert pd.read_excel(tmp_path / "out.xlsx", engine="calamine", **AS_TEXT)["prediction"].tolist() == texts
    assert rows[0]["price"] == "1.50" and (tmp_path / "out.jsonl").read_text().startswith(lines[0][:-2])


@pytest.mark.parametrize("kind", ["lora", "qlora"])
def test_a_bf16_run_answers_in_fp32_where_bf16_is_emulated(kind, tmp_path, model_dir, chat_file, monkeypatch):
    run, trained, tokenizer = finished_run(tmp_path, model_dir, chat_file, bf16=True, finetune_type=kind)
    monkeypatch.setattr("hf_ext.outputs.trained.native_dtypes", lambda device: [])
    model, _ = load_to_answer(run)
    assert {weight.dtype for weight in model.parameters()} <= {torch.float32, torch.uint8}
    with folded(model):
        assert "forward" in vars(model.model.model.layers[0].self_attn.q_proj)
        torch.testing.assert_close(logits_of(model, tokenizer), logits_of(trained, tokenizer), atol=0.02, rtol=0)


def test_a_repeated_header_leaves_the_other_names_as_they_were(learned, tmp_path):
    (tmp_path / "in.csv").write_text("id,Question,note,note\n1,cat 1,a,b\n")
    assert predict(learned, tmp_path / "in.csv", tmp_path / "out.csv") == 0
    header, row = csv.reader(io.StringIO((tmp_path / "out.csv").read_text()))
    assert header[:2] == ["id", "Question"] and row[:4] == ["1", "cat 1", "a", "b"]
