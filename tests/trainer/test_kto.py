import pytest
import trl

import hf_ext
from tests.parity import with_lora
from tests.tiny import tiny_model
from tests.trainer.objectives import assert_parity, build, rows_for, train


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("loss", ["kto", "apo_zero_unpaired"])
def test_every_loss_matches_trl(loss, lora, tmp_path, small_passes):
    model = with_lora(tiny_model()) if lora else tiny_model()
    changes = {"undesirable_weight": 2.0, "num_train_epochs": 2, "eval_strategy": "epoch", "learning_rate": 0.5}
    assert_parity("KTO", model, tmp_path, loss_type=loss, **changes)


@pytest.mark.parametrize("changes", [{}, {"precompute_ref_log_probs": True}, {"max_length": 28}], ids=str)
@pytest.mark.parametrize("answers", [(1, 2), (30, 50)], ids=["short", "long"])
def test_the_kl_term_matches_trl_whether_or_not_its_rows_join_the_batch(answers, changes, tmp_path):
    assert_parity("KTO", tiny_model(), tmp_path, rows=rows_for("KTO", answers=answers), **changes)


def test_a_long_prompt_is_read_once_for_its_answer_and_its_kl_row(tmp_path, passes):
    rows = rows_for("KTO", 4, (1, 2)).map(lambda row, n: {"prompt": f"{n}" + " red" * 200}, with_indices=True)
    train(hf_ext, "KTO", with_lora(tiny_model()), tmp_path, rows)
    assert 2 * 4 * 400 < sum(count for count, _ in passes) < 2 * 4 * 410  # once more for the reference


def test_held_out_rows_share_one_kl_term(tmp_path):
    ours, stock = (build(library, "KTO", tiny_model(), tmp_path, beta=1.0) for library in (hf_ext, trl))
    for trainer in (ours, stock):  # This model is surer of any answer than its reference.
        trainer.ref_model.lm_head.weight.data *= 10
    found, expected = ours.example_figures(ours.eval_dataset), stock.evaluate()
    assert expected["eval_kl"] > 0.1
    assert [row["kl"] for row in found] == pytest.approx([expected["eval_kl"]] * 7, rel=1e-4)
    assert sum(row["loss"] for row in found) / 7 == pytest.approx(expected["eval_loss"], rel=1e-4)
    assert ["rewards/chosen" in row for row in found] == list(ours.eval_dataset["label"])
