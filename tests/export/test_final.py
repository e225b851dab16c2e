import errno
import json
from types import SimpleNamespace

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from hf_ext.export import weights
from hf_ext.export.final import export_final
from hf_ext.system.atomic import atomic
from hf_ext.system.errors import RunError
from tests.export.finished import disturb, finished_run, logits_of
from tests.tiny import tiny_model, tiny_tokenizer


def export(model, folder, tokenizer=None, stop_token_ids=()):
    trainer = SimpleNamespace(model=model, args=SimpleNamespace(should_save=True))
    export_final(trainer, tokenizer or tiny_tokenizer(), folder, stop_token_ids)
    return folder


def with_lora(base, **settings):
    return disturb(get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **settings)))


def assert_loads_as(folder, model, loader=AutoModelForCausalLM):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    torch.testing.assert_close(logits_of(loader.from_pretrained(folder), tokenizer), logits_of(model, tokenizer))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_neox", "opt", "mixtral"])
def test_a_whole_model_is_exported_as_save_pretrained_writes_it(tmp_path, model_type):
    model = tiny_model(model_type, num_key_value_heads=2, ffn_dim=128).eval()
    model.save_pretrained(tmp_path / "stock")
    ours, stock = (load_file(f / "model.safetensors") for f in (export(model, tmp_path / "final"), tmp_path / "stock"))
    torch.testing.assert_close(ours, stock, atol=0, rtol=0)
    assert_loads_as(tmp_path / "final", model)


def test_a_head_trained_apart_from_its_embedding_is_not_tied_again(tmp_path):
    model = tiny_model(tie_word_embeddings=True).eval()
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    export(model, tmp_path / "final")
    assert not json.loads((tmp_path / "final" / "config.json").read_text())["tie_word_embeddings"]
    assert_loads_as(tmp_path / "final", model)


def test_the_export_stops_at_the_trained_token_and_generates_with_a_cache(tmp_path):
    model = tiny_model(use_cache=False)
    model.generation_config.top_p = 0.9  # Without do_sample: published often, and refused by save_pretrained.
    loaded = AutoModelForCausalLM.from_pretrained(export(model, tmp_path / "final", stop_token_ids=[7]))
    assert loaded.generation_config.eos_token_id == [7, 2]
    assert GenerationConfig.from_pretrained(tmp_path / "final").use_cache is not False and loaded.config.use_cache


@pytest.mark.parametrize("part", ["whole", "layers"])
def test_a_compiled_model_exports_an_adapter_that_works(tmp_path, model_dir, part):
    model = with_lora(AutoModelForCausalLM.from_pretrained(model_dir), modules_to_save=["input_layernorm"])
    expected = logits_of(model, tiny_tokenizer())
    layers = model.get_base_model().model.layers
    if part == "layers":
        layers[0] = torch.compile(layers[0], backend="eager")
    export(torch.compile(model, backend="eager") if part == "whole" else model, tmp_path / "final")
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "final")
    torch.testing.assert_close(logits_of(loaded, tiny_tokenizer()), expected)


def test_new_tokens_load_in_stock_peft_without_the_whole_embedding(tmp_path, model_dir, chat_file):
    run, model, _ = finished_run(tmp_path, model_dir, chat_file, added_tokens=["<a>", "<b>"])
    assert_loads_as(run.final, model, AutoPeftModelForCausalLM)
    assert max(len(tensor) for tensor in load_file(run.final / "adapter_model.safetensors").values()) <= 128


def test_new_rows_that_the_adapter_does_not_train_are_saved_with_it(tmp_path, model_dir):
    tokenizer, base = tiny_tokenizer(), AutoModelForCausalLM.from_pretrained(model_dir)
    tokenizer.add_tokens([f"<{n}>" for n in range(80)])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = with_lora(base)
    assert_loads_as(export(model, tmp_path / "final", tokenizer), model, AutoPeftModelForCausalLM)


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("data, cause", [(torch.full((8, 64), torch.nan), "not finite"), (torch.empty(0), "empty")])
def test_broken_weights_are_never_exported(tmp_path, adapted, data, cause):
    model = with_lora(tiny_model()) if adapted else tiny_model()
    [parameter for parameter in model.parameters() if parameter.requires_grad][3].data = data
    with pytest.raises(RunError, match=cause):
        export(model, tmp_path / "final")
    assert list(tmp_path.iterdir()) == []


def test_a_trained_weight_outside_the_adapter_is_named(tmp_path):
    model = with_lora(tiny_model())
    model.get_base_model().model.norm.weight.requires_grad_()
    with pytest.raises(RunError, match="norm.weight is trained but"):
        export(model, tmp_path / "final")


def full_disk(tensors, path, **options):
    path.write_bytes(b"half")
    raise OSError(errno.ENOSPC, "No space left on device")


def wrong_bytes(tensors, path, **options):
    save_file({name: tensor * 2 for name, tensor in tensors.items()}, path, **options)


@pytest.mark.parametrize("save, cause", [(full_disk, "No space left"), (wrong_bytes, "read back")])
def test_a_failed_export_leaves_the_earlier_one_whole(tmp_path, monkeypatch, save, cause):
    first = tiny_model().eval()
    export(first, tmp_path / "final")
    monkeypatch.setattr(weights, "save_file", save)
    with pytest.raises(RunError, match=cause):
        export(tiny_model(seed=1), tmp_path / "final")
    assert [path.name for path in tmp_path.iterdir()] == ["final"]
    assert_loads_as(tmp_path / "final", first)


def test_the_draft_of_a_killed_writer_is_cleared(tmp_path):
    (tmp_path / ".final.partial").mkdir()
    (tmp_path / ".final.partial" / "half").touch()
    with atomic(tmp_path / "final") as draft:
        draft.mkdir()
        (draft / "whole").touch()
        assert not (tmp_path / "final").exists()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["final", "whole"]


def test_the_users_files_survive_a_kill_between_the_two_renames(tmp_path):
    (tmp_path / ".final.old").mkdir()
    (tmp_path / ".final.old" / "model.gguf").write_text("mine")
    export(tiny_model(), tmp_path / "final")
    assert (tmp_path / "final" / "model.gguf").read_text() == "mine"
