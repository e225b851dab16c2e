from dataclasses import asdict

import pytest
import torch
import transformers

import hf_ext
from hf_ext.step.memory import budget
from hf_ext.step.memory.budget import MB
from hf_ext.step.memory.footprint import Footprint, Workload
from hf_ext.step.rows.plan import Plan
from hf_ext.system.errors import UserError
from tests.parity import assert_same_steps, build, ragged_rows, train, with_lora
from tests.tiny import tiny_model


def test_a_smaller_budget_is_met_by_a_leaner_plan():
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    with torch.device("meta"):
        model = with_lora(tiny_model(num_attention_heads=32, num_key_value_heads=8, **shape).bfloat16(), r=16)
    footprint = Footprint(model, Workload(2048, 16, gpu=True, dtype=torch.bfloat16), bits=4)
    plans = [footprint.choose(Plan(fused_lora=True), size * MB) for size in (80_000, 24_000, 16_000, 10_000, 5_000)]
    assert [plan.estimated_MB <= plan.budget_MB for plan in plans] == [True, True, True, True, False]
    assert plans[0].keep_dequantized and not plans[0].checkpointed_layers
    assert not plans[3].keep_dequantized and plans[3].checkpointed_layers > plans[2].checkpointed_layers


@pytest.mark.parametrize("lora", [False, True])
def test_small_micro_batches_and_checkpointing_leave_the_gradient_alone(lora, tmp_path):
    model = with_lora(tiny_model()) if lora else tiny_model()
    trainer = build(hf_ext, model, tmp_path)
    lean = Plan(64, worst_tokens=96, head_rows=7, checkpointed_layers=1, fused_lora=lora, share_prefixes=True)
    trainer.saved_plan = asdict(lean)
    trainer.train()
    assert (trainer.plan.token_budget, trainer.plan.checkpointed_layers) == (64, 1)
    assert_same_steps(trainer, train(transformers, model, tmp_path))


def test_checkpointing_recomputes_with_the_same_dropout(tmp_path):
    model = with_lora(tiny_model(attention_dropout=0.2), lora_dropout=0.2)
    runs = [train(hf_ext, model, tmp_path, activation_checkpointing=on) for on in (False, True)]
    assert [run.plan.checkpointed_layers for run in runs] == [0, 2]
    assert_same_steps(*runs)


def test_a_late_long_row_that_cannot_fit_is_refused_at_the_start(tmp_path):
    rows = [*ragged_rows(), {"input_ids": [5] * 400_000, "labels": [5] * 400_000}]
    room = budget.held_bytes(torch.device("cpu")) // MB + 400
    trainer = build(
        hf_ext,
        tiny_model(max_position_embeddings=2**19),
        tmp_path,
        rows,
        max_memory_MB=room,
        train_sampling_strategy="sequential",
    )
    with pytest.raises(UserError, match=r"400,000 tokens does not fit .* Try max_length \d"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_saved_plan_that_no_longer_fits_is_replaced(tmp_path, capsys):
    trainer = build(hf_ext, tiny_model(), tmp_path)
    trainer.saved_plan = asdict(Plan(token_budget=2**30, worst_tokens=2**30))
    trainer.train()
    assert trainer.plan.token_budget < 2**30 and "planned again" in capsys.readouterr().err


def test_a_step_that_runs_out_of_memory_is_repeated_with_the_same_examples(tmp_path, capsys):
    trainer, failures = build(hf_ext, tiny_model(), tmp_path), []

    def fail_once(grad):
        if trainer.state.global_step == 1 and not failures:
            failures.append(trainer.plan)
            raise torch.OutOfMemoryError("full")

    def watch(module, inputs, output):
        output.register_hook(fail_once)

    trainer.model.model.layers[0].mlp.register_forward_hook(watch)
    trainer.train()
    assert trainer.plan != failures[0] and "Out of memory" in capsys.readouterr().err
    assert_same_steps(trainer, train(transformers, tiny_model(), tmp_path))


def test_a_containers_limit_bounds_the_budget(tmp_path, monkeypatch):
    for name, text in {"unlimited": "max\n", "limited": f"{1024 * MB}\n"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(budget, "_CONTAINER_LIMITS", [tmp_path / "unlimited", tmp_path / "limited", tmp_path / "none"])
    assert budget.budget_bytes(torch.device("cpu")) == 1024 * MB
