import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from hf_ext.system.errors import UserError
from tests.model.build import load, logits, saved, train
from tests.tiny import tiny_model


def moved(model):
    return [bool(p.any()) for name, p in model.named_parameters() if "lora_B" in name]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "falcon", "gpt_neox"])
@pytest.mark.parametrize("settings", [{}, {"finetune_type": "qlora"}, {"finetune_type": "qlora", "bits": 8}])
def test_every_lora_matrix_trains_in_bf16(tmp_path, architecture, settings):
    model, _ = load(saved(tiny_model(architecture), tmp_path), bf16=True, **settings)
    train(model, tmp_path, bf16=True)
    assert len(moved(model)) >= 8
    assert all(moved(model))
    assert any(not p.is_floating_point() for p in model.parameters()) == bool(settings)


@pytest.mark.parametrize("finetune_type", ["lora", "qlora"])
def test_a_reloaded_adapter_starts_where_it_stopped_and_goes_on_training(model_dir, tmp_path, finetune_type):
    first, tokenizer = load(model_dir, finetune_type=finetune_type, lora_r=4, added_tokens=["<a>"])
    ids = torch.tensor([[1, 40, len(tokenizer) - 1, 2]])
    train(first, tmp_path, ids)
    first.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    second, _ = load(model_dir, finetune_type=finetune_type, adapter_name_or_path=str(tmp_path))
    torch.testing.assert_close(logits(second, ids), logits(first, ids))
    train(second, tmp_path, ids)
    before = dict(first.named_parameters())
    changed = {name for name, p in second.named_parameters() if p.requires_grad and not torch.equal(p, before[name])}
    assert changed == {name for name, p in before.items() if p.requires_grad}


def test_an_adapter_is_refused_on_another_model_or_with_tokens_that_it_would_leave_frozen(model_dir, tmp_path):
    load(model_dir)[0].save_pretrained(tmp_path / "adapter")
    adapter = {"adapter_name_or_path": str(tmp_path / "adapter")}
    for shape in ({"num_hidden_layers": 1}, {"intermediate_size": 32}):
        with pytest.raises(UserError, match="was not made for"):
            load(saved(tiny_model(num_key_value_heads=2, **shape), tmp_path / "other"), **adapter)
    with pytest.raises(UserError, match="does not train the embeddings of <a>"):
        load(model_dir, added_tokens=["<a>"], **adapter)


def test_adapter_keys_reach_peft(model_dir):
    keys = {"lora_r": 4, "lora_alpha": 6, "lora_dropout": 0.25, "use_rslora": True, "use_dora": True}
    model, _ = load(model_dir, lora_target_modules=["q_proj"], **keys)
    attention = model.get_base_model().model.layers[0].self_attn
    assert attention.q_proj.scaling["default"] == 6 / 4**0.5
    assert attention.q_proj.lora_dropout["default"].p == 0.25
    assert "default" in attention.q_proj.lora_magnitude_vector
    assert type(attention.k_proj) is torch.nn.Linear


@pytest.mark.parametrize("finetune_type", ["lora", "qlora"])
def test_trained_biases_stay_fp32_beside_a_bf16_base(tmp_path, finetune_type):
    folder = saved(tiny_model("gpt_neox"), tmp_path)
    model, _ = load(folder, finetune_type=finetune_type, lora_bias="all", bf16=True)
    train(model, tmp_path, bf16=True)
    biases = [p for name, p in model.named_parameters() if name.endswith("bias")]
    assert all(bias.dtype == torch.float32 and bias.any() for bias in biases)


@pytest.mark.parametrize("key", ["lora_target_modules", "lora_modules_to_save"])
def test_a_misspelt_module_beside_a_right_one_is_refused(model_dir, key):
    with pytest.raises(UserError, match='no module "v_porj". Did you mean "v_proj"'):
        load(model_dir, **{key: ["q_proj", "v_porj"]})


@pytest.mark.parametrize(
    "settings",
    [
        {"added_tokens": ["<a>"]},
        {"lora_modules_to_save": ["lm_head"], "added_tokens": ["<a>"]},
        {"lora_modules_to_save": ["embed_tokens", "lm_head"]},
    ],
)
def test_tied_embeddings_survive_training_merging_and_reloading(tmp_path, settings):
    folder = saved(tiny_model(tie_word_embeddings=True), tmp_path / "base")
    model, tokenizer = load(folder, **settings)
    train(model, tmp_path, torch.tensor([[1, 40, len(tokenizer) - 1, 2]]))
    model.save_pretrained(tmp_path / "adapter")
    base = AutoModelForCausalLM.from_pretrained(folder)
    base.resize_token_embeddings(max(len(tokenizer), base.config.vocab_size))
    PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(merged), logits(model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        {"lora_target_modules": ["lm_head"], "lora_modules_to_save": ["embed_tokens"]},
        {"lora_target_modules": ["embed_tokens", "v_proj"], "lora_modules_to_save": ["lm_head"]},
        {"lora_target_modules": ["v_proj", "q_proj"], "lora_modules_to_save": ["v_proj", "self_attn"]},
        {"lora_target_modules": ".*embed_tokens", "added_tokens": ["<call>"]},
    ],
)
def test_a_layer_that_would_be_both_adapted_and_trained_in_full_is_refused(tmp_path, keys):
    with pytest.raises(UserError, match="lora_target_modules"):
        load(saved(tiny_model(tie_word_embeddings=True), tmp_path), **keys)
