"""Bases that hold more than their class loads, or hold it in another form."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_ext.cli import main
from hf_ext.export.merge import merge
from tests.commands.runs import train
from tests.export.finished import finished_run
from tests.families import family
from tests.model.build import saved
from tests.runner.forked import flags, read

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK = 16


def rewritten(name, folder, change, quantization=None):
    saved(family(name).to(torch.bfloat16), folder)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    if quantization:
        config = read(folder / "config.json") | {"quantization_config": quantization}
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def as_mxfp4(tensors, exact):
    exact |= tensors
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        tensors[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 7, dtype=torch.uint8)
        exact[name] = FP4[codes].flatten(2).transpose(1, 2) / 2**7
    return tensors


def as_fp8(tensors, exact):
    tensors["mtp.up_proj.weight"] = torch.randn(32, 32) / 50
    exact |= tensors
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        grid = 2.0 ** -torch.randint(6, 9, [side // BLOCK for side in tensors[name].shape])
        scales = grid.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        tensors |= {name: (tensors[name] / scales).to(torch.float8_e4m3fn), f"{name}_scale_inv": grid}
        exact[name] = tensors[name].float() * scales
    return tensors


@pytest.mark.parametrize("finetune_type", ["lora", "qlora", "full"])
@pytest.mark.parametrize(
    ("name", "pack", "quantization"),
    [
        ("gpt-oss", as_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}),
        ("Qwen3-MoE", as_fp8, {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}),
    ],
)
def test_a_base_in_a_format_for_serving_trains_and_leaves_expanded(
    tmp_path, chat_file, name, pack, quantization, finetune_type
):
    exact = {}
    base = rewritten(name, tmp_path / "base", lambda tensors: pack(tensors, exact), quantization)
    keys = {"finetune_type": finetune_type, "max_steps": 2, "learning_rate": 1e-4, "eval_size": 0, "bf16": None}
    run = train(tmp_path / "run", model_name_or_path=base, dataset=chat_file, **keys)
    whole = run / "final" if finetune_type == "full" else merge(run, "original")
    found = {key: tensor.float() for key, tensor in load_file(whole / "model.safetensors").items()}
    exact = {key: tensor.float() for key, tensor in exact.items()}
    torch.testing.assert_close(found, exact, rtol=0.01, atol=5e-4)
    assert all(not torch.equal(found[key], exact[key]) for key in exact if key.endswith("experts.down_proj"))
    assert "quantization_config" not in read(whole / "config.json")


def test_a_merge_that_cannot_be_made_is_refused_before_training(tmp_path, chat_file, capsys):
    base = rewritten("Llama", tmp_path / "base", dict, {"quant_method": "gptq", "bits": 4})
    keys = {"model_name_or_path": base, "dataset": chat_file, "output_dir": tmp_path / "run", "bf16": False}
    assert main(["run", *flags(keys | {"merge": True})]) == 2
    assert "no adapter can be merged" in capsys.readouterr().err


def test_qlora_is_refused_on_an_fp8_base_of_which_it_would_quantize_nothing(tmp_path, chat_file, capsys):
    base = rewritten("Llama", tmp_path / "base", dict, {"quant_method": "fp8"})
    keys = {"model_name_or_path": base, "dataset": chat_file, "output_dir": tmp_path / "run", "bf16": False}
    assert main(["run", *flags(keys | {"finetune_type": "qlora"})]) == 2
    assert "Name the unquantized model" in capsys.readouterr().err


@pytest.mark.parametrize("from_scratch", [False, True])
def test_a_layer_past_the_last_is_kept_from_a_sharded_base_unless_training_is_from_scratch(
    tmp_path, chat_file, from_scratch
):
    base, name = tmp_path / "base", "model.layers.2.mlp.experts.0.up_proj.weight"
    saved(family("GLM-4 MoE"), base).joinpath("model.safetensors").rename(base / "first.safetensors")
    save_file(extra := {name: torch.randn(32, 64)}, base / "second.safetensors")
    places = dict.fromkeys(load_file(base / "first.safetensors"), "first.safetensors") | {name: "second.safetensors"}
    (base / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    run, *_ = finished_run(tmp_path / "run", base, chat_file, finetune_type="full", from_scratch=from_scratch)
    found = load_file(run.final / "model.safetensors")
    assert found.keys() == places.keys() - (extra.keys() if from_scratch else set())
    assert from_scratch or torch.equal(found[name], extra[name])
