"""4-bit weights that inference has repacked, which bitsandbytes does on CPUs with AVX512-BF16."""

import copy

import pytest
import torch
import transformers

import hf_ext
from hf_ext.system.errors import RunError
from tests.parity import assert_same_steps, build, quantized, train, with_lora
from tests.tiny import tiny_model


def four_bit(folder, double):
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": double}
    model = with_lora(quantized(tiny_model().bfloat16(), folder, **settings))
    for layer in layers(model):
        layer.support_avx512bf16_for_cpu = True  # whatever this CPU has
    return model


def layers(model):
    return [module for module in model.modules() if hasattr(module, "support_avx512bf16_for_cpu")]


def repack(model):
    """As the first forward pass of `generate` does, whose kernel needs such a CPU."""
    from bitsandbytes.functional import _convert_weight_packed_for_cpu

    for layer in layers(model):
        layer.weight.data, _ = _convert_weight_packed_for_cpu(layer.weight.data, layer.weight.quant_state)
    return model


class Generate(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        model.eval().generate(input_ids=torch.tensor([[5, 6]]), max_new_tokens=2)


@pytest.mark.parametrize("double", [False, True], ids=["plain", "double"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1], ids=["fast", "stock"])
def test_the_gradient_is_that_of_a_model_that_never_generated(double, smoothing, tmp_path):
    settings = {"label_smoothing_factor": smoothing, "max_steps": 2}
    stock = train(transformers, four_bit(tmp_path, double), tmp_path, **settings)
    trainer = build(hf_ext, four_bit(tmp_path, double), tmp_path, options={"callbacks": [Generate()]}, **settings)
    repack(trainer.model)
    trainer.train()
    assert (trainer.plan is None) == bool(smoothing)
    # Repacking rounds the scales to bf16. Unless they were quantized, those of a bf16 model lose nothing by it.
    assert_same_steps(trainer, stock, 0.02 if double else 1e-4)


@pytest.mark.parametrize("saved", [False, True])
def test_sft_trainer_unpacks_the_weights_before_anything_reads_them(saved, tmp_path):
    from bitsandbytes.functional import dequantize_4bit
    from datasets import Dataset

    from tests.tiny import tiny_chats, tiny_tokenizer

    model = four_bit(tmp_path, double=False)
    before = [dequantize_4bit(layer.weight.data, layer.weight.quant_state) for layer in layers(model)]
    repack(model)
    if saved:
        model.state_dict()  # which half undoes it
    args = hf_ext.SFTConfig(str(tmp_path), bf16=False, use_cpu=True, report_to="none")
    hf_ext.SFTTrainer(model, args, train_dataset=Dataset.from_list(tiny_chats(2)), processing_class=tiny_tokenizer())
    for layer, weight in zip(layers(model), before, strict=True):
        assert torch.equal(dequantize_4bit(layer.weight.data, layer.weight.quant_state), weight)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_model_whose_own_gradient_is_wrong_is_refused(bf16, tmp_path):
    trainer = build(hf_ext, with_lora(tiny_model()), tmp_path, bf16=bf16)
    for name, layer in trainer.model.named_modules():
        if name.endswith("base_layer"):  # as under a kernel that has no backward pass
            layer.forward = lambda x, layer=layer: torch.nn.functional.linear(x.detach(), layer.weight)
    before = copy.deepcopy(trainer.model.state_dict())
    with pytest.raises(RunError, match="own backward pass"):
        trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)


def test_a_wrong_gradient_of_ours_only_turns_the_technique_off(tmp_path, monkeypatch):
    from hf_ext.step.layers.lora import _Lora

    backward = _Lora.backward
    monkeypatch.setattr(_Lora, "backward", lambda *args: tuple(g if g is None else 2 * g for g in backward(*args)))
    assert not train(hf_ext, with_lora(tiny_model()), tmp_path, max_steps=1).plan.fused_lora
