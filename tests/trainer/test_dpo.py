import re
from dataclasses import replace

import pytest
import torch
import trl
from peft import LoraConfig

import hf_ext
from hf_ext.step.flat_model import FlatModel
from hf_ext.step.memory.footprint import Footprint
from tests.parity import assert_same_steps, with_lora
from tests.tiny import tiny_model
from tests.trainer.objectives import assert_parity, build, rows_for, train

LOSSES = re.findall(r"'(\w+)'", trl.DPOConfig.__dataclass_fields__["loss_type"].metadata["help"].partition(".")[2])
LORA = {"options": {"peft_config": LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")}}


def test_the_losses_are_all_of_trls():
    assert len(set(LOSSES)) == 16


@pytest.mark.parametrize("loss", sorted(set(LOSSES)))
def test_every_loss_matches_trl(loss, tmp_path, small_passes):
    model = with_lora(tiny_model()) if len(loss) % 2 else tiny_model()
    rate = 1e-4 if loss in ("ipo", "sppo_hard") else 0.02
    assert_parity("DPO", model, tmp_path, loss_type=loss, label_smoothing=0.1, learning_rate=rate)


@pytest.mark.parametrize(
    "changes",
    [
        LORA | {"num_train_epochs": 2, "eval_strategy": "epoch", "per_device_eval_batch_size": 3},
        {"loss_type": ["sigmoid", "sft", "bco_pair"], "loss_weights": [1, 0.3, 0.5], "use_weighting": True},
        {"ld_alpha": 0.3, "f_divergence_type": "js_divergence", "num_train_epochs": 2},
        {"max_length": 30},
        {"max_length": 20, "truncation_mode": "keep_end"},
        {"precompute_ref_log_probs": True, "eval_strategy": "epoch"},
        {"sync_ref_model": True, "ref_model_sync_steps": 1, "num_train_epochs": 2},
        {"gradient_checkpointing": True},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_options_match_trl(changes, tmp_path):
    assert_parity("DPO", tiny_model(), tmp_path, **changes)


@pytest.mark.parametrize("options", [LORA["options"], {"ref_model": None}], ids=["lora", "full"])
def test_precomputing_without_a_second_model_takes_the_fast_step(options, tmp_path, passes):
    trainer = assert_parity("DPO", tiny_model(), tmp_path, options=options, precompute_ref_log_probs=True)
    assert trainer.ref_model is None
    assert [graded for _, graded in passes] == [False] * 4 + [True] * 2


def test_a_pair_that_no_micro_batch_holds_matches_trl(tmp_path, monkeypatch):
    choose = Footprint.choose
    monkeypatch.setattr(Footprint, "choose", lambda *a: replace(choose(*a), token_budget=32, worst_tokens=32))
    assert_parity("DPO", with_lora(tiny_model()), tmp_path)


def test_a_prompt_is_read_once_for_both_answers_and_once_for_all_epochs_of_the_reference(tmp_path, passes):
    rows = rows_for("DPO", 4).map(lambda row, n: {"prompt": f"{n}" + " red" * 300}, with_indices=True)
    trainer = train(hf_ext, "DPO", tiny_model(), tmp_path, rows, num_train_epochs=3, **LORA)
    tokens = sum(len(row[name]) for row in trainer.train_dataset for name in row if name.endswith("_ids"))
    assert sum(count for count, graded in passes if graded) == pytest.approx(3 * tokens, abs=12)
    assert sum(count for count, graded in passes if not graded) == pytest.approx(tokens, abs=4)


@pytest.mark.parametrize("noise", ["lora_dropout", "attention_dropout", "neftune_noise_alpha"])
def test_the_answers_of_a_pair_share_no_dropout_or_noise(noise, tmp_path, passes):
    model = tiny_model(attention_dropout=0.5 * (noise == "attention_dropout"))
    model = with_lora(model, lora_dropout=0.5 * (noise == "lora_dropout"))
    changes = {"disable_dropout": False} | ({noise: 5.0} if "neftune" in noise else {})
    trainer = train(hf_ext, "DPO", model, tmp_path, **changes)
    tokens = sum(
        2 * len(row["prompt_ids"]) + len(row["chosen_ids"] + row["rejected_ids"]) for row in trainer.train_dataset
    )
    assert sum(count for count, graded in passes if graded) == tokens


def test_a_step_that_runs_out_of_memory_is_repeated_and_counted_once(tmp_path, monkeypatch, capfd):
    run, failures = FlatModel.run, [torch.OutOfMemoryError()]

    def failing(flat, *args, **layout):
        if layout.get("largest") and torch.is_grad_enabled() and failures:
            raise failures.pop()
        return run(flat, *args, **layout)

    monkeypatch.setattr(FlatModel, "run", failing)
    assert_parity("DPO", with_lora(tiny_model()), tmp_path)
    assert "Out of memory, so this step is repeated" in "".join(capfd.readouterr())


def test_a_batch_with_more_than_text_runs_as_in_trl(tmp_path, capfd):
    def collator(rows):
        batch = trl.trainer.dpo_trainer.DataCollatorForPreference(0)(rows)
        return batch | {"position_ids": 2 * batch["attention_mask"].cumsum(1)}

    assert_parity("DPO", tiny_model(), tmp_path, fast=False, options={"data_collator": collator})
    assert "".join(capfd.readouterr()).count("Using the stock step, because a batch's position_ids") == 1


def test_tokenized_rows_are_taken_as_they_are(tmp_path):
    stock = train(trl, "DPO", tiny_model(), tmp_path)
    rows = stock.train_dataset.select_columns(["prompt_ids", "chosen_ids", "rejected_ids"])
    assert_same_steps(train(hf_ext, "DPO", tiny_model(), tmp_path, rows), stock)


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("changes", [{}, {"label_smoothing_factor": 0.1}], ids=["fast", "stock"])
def test_each_held_out_pair_has_trls_fp32_figures_in_a_16_bit_run(lora, changes, tmp_path):
    model = with_lora(tiny_model()) if lora else tiny_model()
    ours, stock = build(hf_ext, "DPO", model, tmp_path, bf16=True, **changes), build(trl, "DPO", model, tmp_path)
    for trainer in (ours, stock):
        for name, parameter in trainer.model.named_parameters():
            parameter.data *= 2 if "lora_B.default" in name else 1
    for number, found in enumerate(ours.example_figures(ours.eval_dataset)[:3]):
        expected = stock.evaluate(rows_for("DPO").select([number]))
        assert abs(found["rewards/margins"]) > 1e-3
        assert found == pytest.approx({name: expected[f"eval_{name}"] for name in found}, rel=1e-4, abs=1e-5)
