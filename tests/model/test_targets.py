import pytest
import torch
from peft import PeftModel
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from transformers import AutoConfig, AutoModelForImageTextToText

from hf_ext.model.build import empty_model
from hf_ext.recipe.fields import ModelArguments
from hf_ext.system.errors import UserError
from tests.export.finished import disturb
from tests.families import family
from tests.model.build import load, logits, saved
from tests.tiny import tiny_tokenizer


def layers(model):
    """Those of the experts, and the others."""
    found = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
    return [[layer for layer in found if isinstance(layer, ParamWrapper) == fused] for fused in (True, False)]


def assert_loads_in_stock_peft(model, name, folder):
    disturb(model).save_pretrained(folder)
    torch.testing.assert_close(logits(PeftModel.from_pretrained(family(name), folder)), logits(model))


@pytest.mark.parametrize(("keys", "rank"), [({}, 4), ({"lora_r": 2}, 1), ({"lora_expert_r": 8, "use_rslora": True}, 8)])
def test_experts_have_their_own_rank_and_the_same_scale(tmp_path, keys, rank):
    deep = {"num_hidden_layers": 3}  # PEFT shortens a long list of names, and then reads them as the experts' too.
    model, _ = load(saved(family("DeepSeek V3", **deep), tmp_path / "base"), **keys)
    disturb(model).save_pretrained(tmp_path)
    again = PeftModel.from_pretrained(family("DeepSeek V3", **deep), tmp_path)
    torch.testing.assert_close(logits(again), logits(model))
    experts, others = layers(again)
    assert [layer.r["default"] for layer in experts] == [rank] * 4
    assert experts[0].scaling == pytest.approx(others[0].scaling)


def test_a_30b_mixture_trains_in_under_3_gib_beside_its_base(tmp_path):
    shape = {"num_hidden_layers": 48, "num_experts": 128, "moe_intermediate_size": 768, "head_dim": 128}
    AutoConfig.for_model("qwen3_moe", hidden_size=2048, **shape).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    trained, total = empty_model(
        ModelArguments(model_name_or_path=str(tmp_path)), tiny_tokenizer()
    ).get_nb_trainable_parameters()
    assert total > 30e9 and 16 * trained < 3 * 2**30  # the weight, its gradient and Adam's two moments


@pytest.mark.parametrize("name", ["Qwen3-MoE", "gpt-oss", "Qwen3.5-MoE"])
@pytest.mark.parametrize("targets", [["q_proj", "gate_proj", "up_proj", "down_proj"], r".*\.(q|gate|up|down)_proj"])
def test_the_usual_names_of_an_mlp_reach_the_experts(tmp_path, name, targets):
    model, _ = load(saved(family(name), tmp_path / "base"), lora_target_modules=targets)
    assert [layer.r["default"] for layer in layers(model)[0]] == [4] * 4
    assert_loads_in_stock_peft(model, name, tmp_path)


def test_dropout_applies_to_all_but_the_experts(tmp_path, capsys):
    base = saved(family("Qwen3-MoE"), tmp_path / "base")
    for keys in ({}, {"adapter_name_or_path": str(tmp_path)}):
        model, _ = load(base, lora_dropout=0.25, **keys)
        experts, others = layers(model)
        assert len(experts) == 4 and {layer.lora_dropout["default"].p for layer in others} == {0.25}
        assert capsys.readouterr().err.count("no dropout for experts") == 1
        assert_loads_in_stock_peft(model, "Qwen3-MoE", tmp_path)


def test_dora_gives_way_to_experts_and_stays_without_them(tmp_path, capsys):
    base = saved(family("gpt-oss"), tmp_path / "base")
    model, _ = load(base, use_dora=True)
    assert layers(model)[0] and capsys.readouterr().err.count("plain LoRA") == 1
    assert_loads_in_stock_peft(model, "gpt-oss", tmp_path)
    experts, others = layers(load(base, use_dora=True, lora_target_modules=["q_proj"])[0])
    assert not experts and others[0].use_dora["default"]


def test_a_router_is_refused_as_a_target(tmp_path):
    with pytest.raises(UserError, match="names the router"):
        load(saved(family("Llama 4"), tmp_path), lora_target_modules=["q_proj", "router"])


@pytest.mark.parametrize(
    "keys", [{"lora_target_modules": ["q_proj"]}, {"lora_target_modules": ".*_proj"}, {"lora_bias": "all"}]
)
def test_no_setting_reaches_a_tower_which_is_not_held_in_training(tmp_path, keys):
    model, _ = load(saved(family("SmolVLM"), tmp_path / "base"), **keys)
    assert [name for name, _ in model.named_parameters() if "vision" in name] == []
    assert_loads_in_stock_peft(model, "SmolVLM", tmp_path)
    stock = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(tmp_path / "base"), tmp_path)
    assert all("text_model" in name for name in stock.targeted_module_names)
