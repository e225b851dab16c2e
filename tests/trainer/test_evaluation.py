import pytest
import torch
import transformers

import hf_ext
from tests.parity import build, pad, ragged_rows
from tests.tiny import tiny_model

LABELLED = [row for row in ragged_rows() if max(row["labels"]) >= 0]


def test_evaluation_gives_the_stock_loss_without_ever_projecting_a_whole_row(tmp_path):
    ours, stock = (build(library, tiny_model(), tmp_path, LABELLED) for library in (hf_ext, transformers))
    ours.evaluate()
    ours.model.lm_head.forward = lambda hidden: pytest.fail("a whole row was projected")
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)
    assert ours.plan


def test_metrics_that_need_logits_get_them(tmp_path, capsys):
    options = {"compute_metrics": lambda result: {"first": result.predictions[0, 0].sum()}}
    ours, stock = (build(lib, tiny_model(), tmp_path, LABELLED, options=options) for lib in (hf_ext, transformers))
    assert ours.evaluate()["eval_first"] == stock.evaluate()["eval_first"]
    assert capsys.readouterr().err.count("need logits") == 1


@pytest.mark.parametrize("smoothing", [0.0, 0.1], ids=["fast", "stock"])
def test_example_losses_are_each_rows_own(smoothing, tmp_path):
    model, rows = tiny_model(), ragged_rows()
    trainer = build(hf_ext, model, tmp_path, label_smoothing_factor=smoothing)
    for row, found in zip(rows, trainer.example_losses(rows), strict=True):
        batch = pad([row])
        logits, labels = model(batch["input_ids"]).logits[0, :-1], batch["labels"][0, 1:]
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        assert found == pytest.approx(
            (loss, int((labels != -100).sum()), int((logits.argmax(1) == labels).sum())), rel=1e-5
        )
    assert (trainer.plan is None) == bool(smoothing)
