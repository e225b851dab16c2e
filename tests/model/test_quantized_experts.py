"""QLoRA's experts, against a plain model that holds what bitsandbytes dequantizes them to."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import get_peft_model_state_dict, set_peft_model_state_dict

from hf_ext.answers.generate import generate
from hf_ext.export.merge import merge
from hf_ext.model.anatomy import expert_weights
from hf_ext.model.quantized_experts import quantized_stacks
from hf_ext.outputs.trained import load_trained
from tests.commands.runs import train
from tests.export.finished import disturb, finished_run, logits_of
from tests.families import FAMILIES, family
from tests.model.build import load, saved
from tests.runner.forked import read
from tests.step.test_families_flat import assert_as_apart, lively


def rounded(model, names):
    for name in names:
        weight = model.get_parameter(name)
        weight.data = dequantize_4bit(*quantize_4bit(weight.data, compress_statistics=True, quant_type="nf4"))
    return model


@pytest.mark.parametrize("name", FAMILIES)
def test_qlora_on_the_fast_step_has_the_gradient_of_lora_on_the_dequantized_base(name, tmp_path):
    base = lively(family(name))
    quantized = disturb(load(saved(base, tmp_path / "base"), finetune_type="qlora", lora_r=8)[0])
    held = quantized.get_base_model().named_parameters()
    packed = [key.replace(".base_layer", "") for key, weight in held if weight.dtype == torch.uint8]
    assert packed and set(expert_weights(base)) <= set(packed)
    plain = load(saved(rounded(base, packed), tmp_path / "rounded"), finetune_type="lora", lora_r=8)[0]
    set_peft_model_state_dict(plain, get_peft_model_state_dict(quantized))
    assert_as_apart(quantized, oracle=plain)


def test_the_experts_take_under_28_percent_of_their_16_bit_bytes(tmp_path):
    base = family("Qwen3-MoE", hidden_size=256, moe_intermediate_size=96, num_experts=8).bfloat16()
    model = load(saved(base, tmp_path), bf16=True, finetune_type="qlora")[0]
    held = 0
    for module in model.modules():
        for name, stack in quantized_stacks(module).items():
            tensors = [module._parameters[name], *stack.state.as_dict(packed=True).values()]
            held += sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    assert 0.25 < held / sum(base.get_parameter(name).nbytes for name in expert_weights(base)) < 0.28


def test_a_finished_run_loads_and_merges_on_the_experts_that_it_was_trained_on(tmp_path, chat_file):
    base = saved(lively(family("Qwen3-MoE")), tmp_path / "base")
    run, model, tokenizer = finished_run(tmp_path / "run", base, chat_file, finetune_type="qlora")
    expected = logits_of(model, tokenizer)
    torch.testing.assert_close(logits_of(load_trained(run.path)[0], tokenizer), expected)
    merged = type(model.get_base_model()).from_pretrained(merge(run.path), dtype=torch.float32)
    assert (logits_of(merged, tokenizer) - expected).abs().median() < 0.02 * expected.std()
    original = type(merged).from_pretrained(merge(run.path, "original"), dtype=torch.float32)
    assert (logits_of(original, tokenizer) - expected).abs().median() > 0.05 * expected.std()


def test_a_16_bit_run_learns_and_its_merged_model_scores_alike(tmp_path, chat_file):
    keys = {"finetune_type": "qlora", "bf16": True, "max_steps": 3, "learning_rate": 3e-3, "merge": True}
    out = train(
        tmp_path / "out", model_name_or_path=saved(family("gpt-oss"), tmp_path / "base"), dataset=chat_file, **keys
    )
    metrics = read(out / "metrics.json")
    assert read(out / "run.json")["plan"]["grouped_experts"] and metrics["eval_loss"] < metrics["initial_eval_loss"]
    assert metrics["merged_eval_loss"] == pytest.approx(metrics["eval_loss"], abs=0.01)


@pytest.mark.parametrize("name", ["Qwen3-MoE", "Llama 4"])
def test_answers_are_the_likeliest_tokens_also_where_the_config_asks_for_a_balancing_loss(name, tmp_path):
    base = saved(lively(family(name, output_router_logits=True)), tmp_path)
    model, prompts = disturb(load(base, finetune_type="qlora")[0]), [[5, 6, 7], [8] * 40]
    for prompt, answer in zip(prompts, generate(model, prompts, 6), strict=True):
        logits = model(input_ids=torch.tensor([prompt + answer.ids]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        assert answer.ids == logits.argmax(1).tolist() != []
