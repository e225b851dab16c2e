import sys

import httpx2
import kernels
import pytest
import torch
from transformers import AutoModelForCausalLM, T5Config

from hf_ext.model import pretrained, quantize
from hf_ext.model.build import empty_model
from hf_ext.model.pretrained import load_config, load_tokenizer
from hf_ext.model.quantize import import_bitsandbytes_offline
from hf_ext.recipe.fields import ModelArguments
from hf_ext.system.errors import RunError, UserError
from tests.model.build import IDS, load, logits, saved, train
from tests.tiny import tiny_model


def dtypes(model, trained):
    return {p.dtype for p in model.parameters() if p.requires_grad == trained}


def test_full_tuning_of_a_bf16_checkpoint_moves_norms_at_a_tiny_learning_rate(tmp_path):
    model, _ = load(saved(tiny_model().bfloat16(), tmp_path), finetune_type="full", bf16=True)
    trainer = train(model, tmp_path, max_steps=1, learning_rate=1e-6, bf16=True)
    assert {state["exp_avg"].dtype for state in trainer.optimizer.state.values()} == {torch.float32}
    assert (model.model.norm.weight != 1).any()


@pytest.mark.parametrize("finetune_type", ["full", "lora"])
def test_dtype_opts_in_to_16_bit_trained_weights(model_dir, finetune_type):
    model, _ = load(model_dir, finetune_type=finetune_type, dtype="bfloat16", bf16=True)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(("finetune_type", "frozen"), [("lora", set()), ("qlora", {torch.uint8})])
def test_frozen_weights_take_the_compute_type_and_trained_ones_fp32(model_dir, finetune_type, frozen):
    model, _ = load(model_dir, finetune_type=finetune_type, bf16=True, lora_modules_to_save=["norm"])
    assert dtypes(model, trained=True) == {torch.float32}
    assert dtypes(model, trained=False) == {torch.bfloat16, *frozen}
    assert not model.is_gradient_checkpointing


@pytest.mark.parametrize(("quant_type", "double_quant"), [("nf4", True), ("fp4", False)])
def test_quantization_keys_reach_bitsandbytes(model_dir, quant_type, double_quant):
    model, _ = load(model_dir, finetune_type="qlora", quant_type=quant_type, double_quant=double_quant, bf16=True)
    layers = [module for module in model.modules() if getattr(module, "quant_storage", None)]
    found = {(m.weight.quant_state.quant_type, m.weight.quant_state.nested, m.compute_dtype) for m in layers}
    assert len(layers) == 14
    assert found == {(quant_type, double_quant, torch.bfloat16)}


def test_evaluation_leaves_4_bit_gradients_as_they_were(model_dir):
    model, _ = load(model_dir, finetune_type="qlora")

    def gradients():
        loss = model.train()(input_ids=IDS, labels=IDS).loss
        return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])

    before = gradients()
    logits(model)
    torch.testing.assert_close(gradients(), before, rtol=0, atol=0)


def test_from_scratch_draws_seeded_new_weights_for_the_whole_vocabulary(tmp_path):
    folder = saved(tiny_model(vocab_size=100), tmp_path)
    (first, tokenizer), (second, _) = (load(folder, finetune_type="full", from_scratch=True) for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert len(first.lm_head.weight) == len(tokenizer)
    assert not torch.equal(first.lm_head.weight[:100], AutoModelForCausalLM.from_pretrained(folder).lm_head.weight)


def test_a_quantized_checkpoint_takes_an_adapter_and_refuses_full_tuning(model_dir, tmp_path):
    quantized = load(model_dir, finetune_type="qlora")[0].unload()
    folder = saved(quantized, tmp_path)
    torch.testing.assert_close(logits(load(folder, finetune_type="qlora")[0]), logits(quantized))
    with pytest.raises(UserError, match="is quantized"):
        load(folder, finetune_type="full")


@pytest.mark.parametrize("settings", [{"finetune_type": "full"}, {"added_tokens": ["<a>"], "use_dora": True}])
def test_empty_model_has_the_real_shapes_and_needs_no_weights(tmp_path, settings):
    real, tokenizer = load(saved(tiny_model(), tmp_path), **settings)
    (tmp_path / "model.safetensors").unlink()
    empty = empty_model(ModelArguments(model_name_or_path=str(tmp_path), **settings), tokenizer)

    def outline(model):
        return {name: (p.shape, p.dtype, p.requires_grad) for name, p in model.named_parameters()}

    assert outline(empty) == outline(real)
    assert all(p.is_meta for p in empty.parameters())


def test_an_attention_kernel_that_cannot_run_falls_back_with_one_line(model_dir, tmp_path, capsys):
    assert load(model_dir, attn_implementation="eager")[0].config._attn_implementation == "eager"
    assert load(model_dir, attn_implementation="flash_attention_2")[0].config._attn_implementation == "sdpa"
    bloom, _ = load(saved(tiny_model("bloom"), tmp_path), attn_implementation="sdpa")
    assert bloom.config._attn_implementation == "eager"
    assert capsys.readouterr().err.count("cannot be used") == 2
    with pytest.raises(UserError, match="attn_implementation"):
        load(model_dir, attn_implementation="spda")


def test_a_folder_that_cannot_be_trained_is_refused_with_the_cause(tmp_path):
    T5Config().save_pretrained(tmp_path / "t5")
    tiny_model().save_pretrained(tmp_path / "bare")
    tiny_model("gpt2").save_pretrained(tmp_path / "bare-gpt2")
    (saved(tiny_model(), tmp_path / "cut") / "model.safetensors").write_bytes(b"cut short")
    load(saved(tiny_model(), tmp_path / "base"))[0].save_pretrained(tmp_path / "adapter")
    saved(tiny_model().model, tmp_path / "headless")
    causes = {
        "headless": "such as lm_head.weight",
        "t5": "no causal language model",
        "cut": "cannot be loaded",
        "adapter": "adapter_name_or_path",
    }
    for name, cause in {**causes, "bare": "tokenizer_name_or_path", "bare-gpt2": "tokenizer_name_or_path"}.items():
        with pytest.raises(UserError, match=cause):
            load_config(ModelArguments(model_name_or_path=str(tmp_path / name)))
            load(tmp_path / name)


def test_a_download_is_retried_and_a_lasting_outage_is_no_fault_of_the_recipe(monkeypatch):
    monkeypatch.setattr("hf_ext.system.retry.FIRST_WAIT", 0)

    def flaky(failures):
        def download():
            if next(failures, None):
                raise OSError("We couldn't connect") from ConnectionError("reset")
            return "config"

        return download

    assert pretrained.fetch("model_name_or_path", "me/model", flaky(iter([True] * 5))) == "config"
    with pytest.raises(RunError, match="download failed") as raised:
        pretrained.fetch("model_name_or_path", "me/model", flaky(iter([True] * 6)))
    assert raised.value.exit_status == 1


def test_a_tokenizer_without_a_pad_token_pads_with_eos(model_dir, tmp_path):
    tokenizer = load_tokenizer(ModelArguments(model_name_or_path=str(model_dir)))
    tokenizer.pad_token = None
    tokenizer.save_pretrained(tmp_path)
    padded = load_tokenizer(ModelArguments(model_name_or_path=str(model_dir), tokenizer_name_or_path=str(tmp_path)))
    assert (padded.pad_token_id, len(padded)) == (tokenizer.eos_token_id, len(tokenizer))


def test_importing_bitsandbytes_asks_the_hub_for_nothing(monkeypatch):
    """In this process the import has long happened, so the kernel that it asks for is asked for again."""
    monkeypatch.setenv("LOCAL_KERNELS", "me/mine=/nowhere")
    monkeypatch.delitem(sys.modules, "bitsandbytes")
    monkeypatch.setattr("importlib.import_module", lambda name: None)
    import_bitsandbytes_offline()
    monkeypatch.setattr(httpx2.Client, "send", lambda *args, **kwargs: pytest.fail("a request was sent"))
    with pytest.raises((OSError, ValueError)):
        kernels.get_kernel("kernels-community/quantization-bitsandbytes", version=1, backend="cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(300, 512), (33, 7)])
def test_nf4_on_a_cpu_equals_bitsandbytes_bit_for_bit(dtype, shape, monkeypatch):
    quantize.import_bitsandbytes_offline()
    from bitsandbytes.functional import get_4bit_type, quantize_nf4

    torch.manual_seed(0)
    weight, levels = torch.randn(shape).to(dtype), get_4bit_type("nf4", "cpu")
    weight.view(-1)[:128] = 0  # a block of zeros, and one of the values that lie right between two levels
    weight.view(-1)[64:80] = torch.cat([(levels[:-1] + levels[1:]) / 2, torch.ones(1)])
    codes, state = quantize_nf4(weight)
    if weight.numel() % 64 == 0:
        monkeypatch.delattr(torch, "bucketize")  # the search that it must not fall back on
    with quantize.quantizable_layers():
        quick_codes, quick_state = quantize_nf4(weight)
    torch.testing.assert_close((quick_codes, quick_state.absmax), (codes, state.absmax), rtol=0, atol=0)
