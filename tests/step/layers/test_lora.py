import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import hf_ext
from hf_ext.step.layers.lora import FusedLora
from tests.parity import assert_parity, assert_same_steps, build, quantized, relative_error, train, with_lora
from tests.tiny import tiny_model


def adapted(width, rate):
    """A LoRA layer that returns its input after dropout."""
    torch.manual_seed(0)
    config = LoraConfig(r=width, lora_alpha=width, lora_dropout=rate, target_modules=["0"])
    layer = get_peft_model(torch.nn.Sequential(torch.nn.Linear(width, width, bias=False)), config).base_model.model[0]
    torch.nn.init.zeros_(layer.base_layer.weight)
    torch.nn.init.eye_(layer.lora_A["default"].weight)
    torch.nn.init.eye_(layer.lora_B["default"].weight)
    return layer, FusedLora(layer)


def test_dropout_masks_have_the_rate_and_no_pattern():
    layer, fused = adapted(256, 0.25)
    masks = []
    for _ in range(2):
        fused.draw(4096)
        masks.append(fused.forwards()[layer](torch.ones(4096, 256)).detach())
    assert masks[0].unique().tolist() == pytest.approx([0, 1 / 0.75])
    assert masks[0].mean().item() == pytest.approx(1, abs=0.003)
    # Independent draws would give correlations with a deviation of one over the root of their number.
    for samples in (torch.cat(masks, 1).t(), masks[0][:512]):
        correlations = torch.corrcoef(samples)[tuple(torch.triu_indices(512, 512, 1))]
        assert correlations.std().item() == pytest.approx(samples.shape[1] ** -0.5, rel=0.05)


def test_the_backward_pass_uses_the_forward_mask():
    layer, fused = adapted(32, 0.5)
    fused.draw(64)
    mask = fused.forwards()[layer](torch.ones(64, 32)).detach()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    x, grad = torch.randn(64, 32, requires_grad=True), torch.randn(64, 32)
    inputs = [x, layer.lora_A["default"].weight, layer.lora_B["default"].weight]
    expected = torch.autograd.grad(layer.base_layer(x) + (x * mask) @ inputs[1].t() @ inputs[2].t(), inputs, grad)
    assert max(map(relative_error, torch.autograd.grad(fused.forwards()[layer](x), inputs, grad), expected)) < 1e-5


@pytest.mark.parametrize("keep", [True, False])
def test_qlora_matches_bitsandbytes_and_evaluation_does_not_disturb_it(keep, tmp_path):
    model = with_lora(quantized(tiny_model(), tmp_path))
    trainer = build(hf_ext, model, tmp_path, eval_strategy="steps", eval_steps=1)
    trainer.saved_plan = {"fused_lora": True, "keep_dequantized": keep}
    trainer.predict(trainer.eval_dataset[:1])  # on bitsandbytes' own forward pass
    trainer.train()
    assert trainer.plan.fused_lora and trainer.plan.keep_dequantized == keep
    assert_same_steps(trainer, train(transformers, model, tmp_path))


def test_an_8_bit_base_trains_on_the_fast_step(tmp_path):
    model = with_lora(quantized(tiny_model(), tmp_path, load_in_8bit=True))
    assert assert_parity(model, tmp_path, tolerance=0.05).plan


@pytest.mark.parametrize("form", ["dense", "bias", "conv1d", "4bit", "4bit kept", "packed", "dropout", "compiled"])
def test_an_update_below_the_last_bit_of_the_product_is_kept(form, tmp_path):
    bf16 = torch.bfloat16
    if form == "packed" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN packs no bf16 weights on this CPU")
    base = tiny_model("gpt2") if form == "conv1d" else tiny_model(attention_bias=form in ("bias", "compiled"))
    base = quantized(base, tmp_path, dtype=bf16) if "4bit" in form else base.to(bf16)
    model = with_lora(base, lora_dropout=1e-9 * (form == "dropout"), fan_in_fan_out=form == "conv1d")
    fused = FusedLora(model)
    fused.hold_weights(bf16, dequantize=form == "4bit kept", pack=form == "packed")
    fused.draw(2048)
    layer, forward = fused.layers[0], next(iter(fused.forwards().values()))
    forward = torch.compile(forward, fullgraph=True, backend="aot_eager") if form == "compiled" else forward
    torch.nn.init.normal_(layer.up.weight, std=1e-4)
    bias = 0 if layer.base.bias is None else torch.nn.init.normal_(layer.base.bias, std=0.2).double()
    x = torch.randn(2048, 64).to(bf16)
    update = x.double() @ layer.down.weight.double().t() @ layer.up.weight.double().t() * layer.scale
    frozen = x.double() @ layer.frozen.read(bf16).double().t() + bias
    # How much of the update is in the result. Added to a rounded product, about half is.
    kept = ((forward(x).double() - frozen) * update).sum() / update.square().sum()
    assert kept.item() == pytest.approx(1, abs=0.03)


def test_trained_biases_get_their_gradient(tmp_path):
    assert assert_parity(with_lora(tiny_model(attention_bias=True), bias="all"), tmp_path).plan.fused_lora
