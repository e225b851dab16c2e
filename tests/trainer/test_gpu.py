from dataclasses import asdict

import numpy as np
import pytest
import torch
import transformers

import hf_ext
from hf_ext.step.layers import attention_flash
from hf_ext.step.memory.budget import MB
from hf_ext.step.rows.plan import Plan
from tests.parity import assert_parity, assert_same_steps, build, losses, quantized, train, with_lora
from tests.tiny import VOCAB, tiny_model

pytestmark = pytest.mark.gpu

TOLERANCE = {"bf16": 0.05, "fp16": 0.01}


@pytest.fixture(autouse=True)
def fresh_state():
    torch.compiler.reset()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    "architecture, shape",
    [
        ("llama", {"num_key_value_heads": 2}),
        ("gpt_neox", {}),
        ("mistral", {"num_key_value_heads": 2, "sliding_window": 50}),
        ("gemma2", {"num_key_value_heads": 2, "head_dim": 16}),
    ],
)
def test_gradients_match_stock(architecture, shape, lora, precision, tmp_path):
    model = tiny_model(architecture, **shape)
    changes = {"use_cpu": False, "max_grad_norm": 100.0, precision: True}  # clipping takes off fp16's loss scale
    trainer = assert_parity(with_lora(model) if lora else model, tmp_path, TOLERANCE[precision], **changes)
    assert trainer.plan.share_prefixes and trainer.plan.fused_lora == lora


def test_gradients_match_stock_on_a_card_without_flash_attention(tmp_path, monkeypatch):
    monkeypatch.setattr(attention_flash, "_has_flash", lambda device: False)
    assert assert_parity(with_lora(tiny_model()), tmp_path, 0.01, use_cpu=False, fp16=True, max_grad_norm=100.0).plan


@pytest.mark.parametrize("keep, compile", [(True, False), (False, False), (False, True)])
def test_qlora_matches_bitsandbytes(keep, compile, tmp_path):
    model = with_lora(quantized(tiny_model(), tmp_path, "cuda", torch.bfloat16), lora_dropout=1e-9)
    trainer = build(hf_ext, model, tmp_path, use_cpu=False, bf16=True)
    trainer.saved_plan = asdict(Plan(fused_lora=True, share_prefixes=True, keep_dequantized=keep, compile=compile))
    trainer.train()
    assert (trainer.plan.fused_lora, trainer.plan.keep_dequantized, trainer.plan.compile) == (True, keep, compile)
    assert_same_steps(trainer, train(transformers, model, tmp_path, use_cpu=False, bf16=True), TOLERANCE["bf16"])


def test_compiled_full_tuning_matches_stock(tmp_path):
    model = tiny_model("gpt_neox", hidden_size=256)
    trainer = build(hf_ext, model, tmp_path, use_cpu=False, bf16=True)
    trainer.saved_plan = asdict(Plan(token_budget=32768, share_prefixes=True, compile=True))
    trainer.train()
    assert trainer.plan.compile
    assert_same_steps(trainer, train(transformers, model, tmp_path, use_cpu=False, bf16=True), TOLERANCE["bf16"])


def test_qlora_learns_with_paged_8_bit_adamw(tmp_path):
    model = with_lora(quantized(tiny_model(), tmp_path, "cuda", torch.bfloat16), r=64)
    changes = {"optim": "paged_adamw_8bit", "learning_rate": 3e-3, "gradient_accumulation_steps": 6}
    ours, stock = (
        train(library, model, tmp_path, use_cpu=False, bf16=True, num_train_epochs=10, **changes)
        for library in (hf_ext, transformers)
    )
    assert ours.plan and losses(ours)[-1] < losses(ours)[0] - 0.1
    assert losses(ours) == pytest.approx(losses(stock), rel=0.01)


def roomy_run(folder, **changes):
    """About 3 GB of activations when nothing holds it back."""
    model = with_lora(tiny_model(hidden_size=512, intermediate_size=4096, num_hidden_layers=6).bfloat16())
    rows = [
        {"input_ids": ids, "labels": ids} for ids in np.random.default_rng(0).integers(3, VOCAB, (24, 2000)).tolist()
    ]
    return build(hf_ext, model, folder, rows, use_cpu=False, bf16=True, per_device_train_batch_size=4, **changes)


def test_the_planner_keeps_under_a_memory_cap(tmp_path):
    free = roomy_run(tmp_path)
    free.train()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    cap = torch.cuda.memory_reserved() // MB + 600
    capped = roomy_run(tmp_path, max_memory_MB=cap)
    capped.train()
    assert torch.cuda.max_memory_reserved() <= cap * MB < free.plan.estimated_MB * MB
    assert_same_steps(capped, free, TOLERANCE["bf16"])


def test_a_real_out_of_memory_error_is_survived(tmp_path, capsys):
    class Neighbour(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 1:
                torch.cuda.empty_cache()
                self.taken = torch.empty(
                    cap * MB - torch.cuda.memory_reserved() - 900 * MB, dtype=torch.uint8, device="cuda"
                )

    free = roomy_run(tmp_path)
    free.train()
    cap = torch.cuda.memory_allocated() // MB + 8000
    squeezed = roomy_run(tmp_path, max_memory_MB=cap, options={"callbacks": [Neighbour()]})
    squeezed.train()
    assert "Out of memory" in capsys.readouterr().err
    assert_same_steps(squeezed, free, TOLERANCE["bf16"])
