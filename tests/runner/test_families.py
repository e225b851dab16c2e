"""Models of unlike build go through all of a 16-bit run: its scoring in fp32, its export and its merge."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.commands.runs import train
from tests.runner.forked import read
from tests.tiny import tiny_model, tiny_tokenizer

EXPERTS = {"num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAMBA = {"num_heads": 8, "head_dim": 16, "state_size": 4, "n_groups": 1, "chunk_size": 8}
FAMILIES = {
    "qwen3_moe": (EXPERTS, {"merge": True}),  # PEFT adapts the fused experts' weights themselves
    "mamba2": (MAMBA, {"finetune_type": "full"}),  # its config holds an infinity
    "mpt": ({}, {"merge": True}),  # the probe fails on it
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_trained_scored_and_exported_in_bf16(family, chat_file, tmp_path):
    shape, settings = FAMILIES[family]
    tiny_model(family, **shape).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    settings = settings | {"dataset": chat_file, "bf16": True, "max_steps": 3, "learning_rate": 3e-3}
    out = train(tmp_path / "out", model_name_or_path=tmp_path / "base", **settings)
    metrics = read(out / "metrics.json")
    assert metrics["eval_loss"] < metrics["initial_eval_loss"]
    assert metrics.get("merged_eval_loss", metrics["eval_loss"]) == pytest.approx(metrics["eval_loss"], abs=0.02)
    AutoModelForCausalLM.from_pretrained(out / ("merged" if "merge" in settings else "final"))


def test_a_small_update_survives_a_merge_into_16_bit_values_that_are_stored_in_fp32(chat_file, tmp_path):
    tiny_model().to(torch.bfloat16).float().save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    settings = {"dataset": chat_file, "max_steps": 2, "learning_rate": 1e-5, "merge": True}
    out = train(tmp_path / "out", model_name_or_path=tmp_path / "base", **settings)
    base, merged = (
        AutoModelForCausalLM.from_pretrained(f, dtype=torch.float32) for f in (tmp_path / "base", out / "merged")
    )
    before, after = (model.model.layers[0].mlp.up_proj.weight for model in (base, merged))
    large = before.abs() > 2**-6  # Rounded to the nearest, none of these would move.
    assert (before != after)[large].any()
