import json
import shutil
import subprocess
import sys
import weakref
from contextlib import ExitStack

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from hf_ext.answers.held_out import held_out_rows
from hf_ext.cli import main
from hf_ext.export import merge as merging
from hf_ext.export import weights
from hf_ext.export.merge import merge
from hf_ext.export.merge_check import sample_answers
from hf_ext.model.quantize import import_bitsandbytes_offline
from hf_ext.outputs.trained import load_trained
from hf_ext.system.errors import RunError, UserError
from tests.export.finished import finished_run, logits_of
from tests.tiny import tiny_model, tiny_tokenizer

TIED = {"tie_word_embeddings": True}
NEW_TOKEN = {"added_tokens": ["<call>"]}
# name: (the base's config, the recipe's keys)
CASES = {
    "lora": ({}, {}),
    "rslora": ({}, {"use_rslora": True, "lora_alpha": 8}),
    "dora": ({}, {"use_dora": True}),
    "qlora": ({}, {"finetune_type": "qlora"}),
    "qlora_dora": ({}, {"finetune_type": "qlora", "use_dora": True, "lora_target_modules": ["q_proj", "up_proj"]}),
    "qlora_8bit": ({}, {"finetune_type": "qlora", "bits": 8}),
    "tied_new_token": (TIED, NEW_TOKEN),
    "untied_new_token": ({}, NEW_TOKEN),
    "tied_trained_embedding": (TIED, {**NEW_TOKEN, "lora_modules_to_save": ["embed_tokens", "norm"]}),
    "tied_adapted_head": (TIED, {"lora_target_modules": ["lm_head", "v_proj"]}),
    "tied_adapted_embedding": (TIED, {"lora_target_modules": ["embed_tokens", "v_proj"]}),
    "tied_both_adapted": (TIED, {"lora_target_modules": ["embed_tokens", "lm_head"]}),
    "tied_qlora_dora": (
        TIED,
        {"finetune_type": "qlora", "use_dora": True, "lora_target_modules": ".*embed_tokens|lm_head"},
    ),
    "gpt2_trained_embedding": ({"model_type": "gpt2"}, {**NEW_TOKEN, "lora_modules_to_save": ["wte"]}),
    "neox_tied_embedding": ({"model_type": "gpt_neox", **TIED}, {**NEW_TOKEN, "lora_modules_to_save": ["embed_in"]}),
    "gpt2_dora_biases": ({"model_type": "gpt2"}, {"use_dora": True, "lora_bias": "all"}),
    "gpt2_qlora": ({"model_type": "gpt2"}, {"finetune_type": "qlora", "lora_target_modules": ["c_attn", "c_fc"]}),
    "gpt2_qlora_dora": ({"model_type": "gpt2"}, {"finetune_type": "qlora", "use_dora": True}),
    "neox": ({"model_type": "gpt_neox"}, {}),
    "falcon_qlora": ({"model_type": "falcon"}, {"finetune_type": "qlora"}),
    "experts": ({"model_type": "mixtral", "num_key_value_heads": 2, "num_local_experts": 2}, {}),
}
STOCK_LOADER = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
for folder in sys.argv[1:]:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    logits = model(torch.tensor([[*range(3, 35), len(tokenizer) - 1, 5]])).logits[0]
    torch.save(logits.detach(), f"{folder}.logits")
assert not {"hf_ext", "peft"} & sys.modules.keys()
"""


def save_base(folder, dtype=torch.float32, **config):
    tiny_model(**config).to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def distance(logits, expected):
    return ((logits.float() - expected).norm() / expected.norm()).item()


@pytest.fixture(scope="module")
def merged(tmp_path_factory, chat_file):
    """For each case: its run, the trained logits, and those of merged/ in a process that has only transformers."""
    cases = {}
    for name, (config, keys) in CASES.items():
        home = tmp_path_factory.mktemp(name)
        run, model, tokenizer = finished_run(home / "run", save_base(home / "base", **config), chat_file, **keys)
        merge(run.path)
        cases[name] = run, logits_of(model, tokenizer)
    subprocess.run([sys.executable, "-c", STOCK_LOADER, *(run.merged for run, _ in cases.values())], check=True)
    return {name: (run, logits, torch.load(f"{run.merged}.logits")) for name, (run, logits) in cases.items()}


@pytest.fixture
def copy_of(merged, tmp_path):
    return lambda name: type(merged[name][0])(shutil.copytree(merged[name][0].path, tmp_path / "run"))


@pytest.mark.parametrize("case", CASES)
def test_stock_transformers_gets_the_trained_logits_from_merged(merged, case):
    run, expected, logits = merged[case]
    assert logits.dtype == torch.bfloat16
    assert distance(logits, expected) < (0.03 if case == "qlora_8bit" else 0.015)  # int8 rounds activations too.
    metrics = run.read_metrics()
    assert metrics["merged_eval_loss"] == pytest.approx(metrics["eval_loss"], abs=0.01)


@pytest.mark.parametrize("case", CASES)
def test_load_trained_gives_the_trained_model(merged, case):
    run, expected, _ = merged[case]
    assert distance(logits_of(*load_trained(run.path)), expected) < 1e-5


def test_merged_has_the_template_the_stop_token_and_no_trace_of_quantization(merged):
    run = merged["qlora"][0]
    assert AutoTokenizer.from_pretrained(run.merged).chat_template == tiny_tokenizer().chat_template
    assert json.loads((run.merged / "generation_config.json").read_text())["eos_token_id"] == 2
    assert "quantization_config" not in json.loads((run.merged / "config.json").read_text())


def test_tied_embeddings_stay_tied_with_a_new_token(merged):
    folder = merged["tied_new_token"][0].merged
    assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"]
    assert "lm_head.weight" not in load_file(folder / "model.safetensors")


@pytest.mark.parametrize("case", ["neox", "experts"])
def test_merged_keeps_the_published_tensor_names(merged, case):
    run = merged[case][0]
    base = run.path.parent / "base"
    assert load_file(run.merged / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()


def test_the_original_base_is_another_target_and_further_from_what_was_trained(merged, copy_of):
    run, (_, trained, dequantized) = copy_of("qlora"), merged["qlora"]
    merge(run.path, "original")
    tokenizer = AutoTokenizer.from_pretrained(run.final)
    original = logits_of(AutoModelForCausalLM.from_pretrained(run.merged), tokenizer)
    adapter_on_original = logits_of(AutoModelForCausalLM.from_pretrained(run.final), tokenizer)
    assert distance(original, adapter_on_original) < 0.015
    assert distance(original, trained) > 3 * distance(dequantized, trained)
    assert run.read_metrics()["merge_base"] == "original"


def test_an_already_quantized_base_merges(tmp_path, model_dir, chat_file):
    import_bitsandbytes_offline()
    quantized = AutoModelForCausalLM.from_pretrained(
        model_dir, quantization_config=BitsAndBytesConfig(load_in_4bit=True)
    )
    quantized.save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    run, model, tokenizer = finished_run(tmp_path / "run", tmp_path / "base", chat_file, finetune_type="qlora")
    loaded = AutoModelForCausalLM.from_pretrained(merge(run.path))
    assert distance(logits_of(loaded, tokenizer), logits_of(model, tokenizer)) < 0.015


def test_shards_keep_to_their_size_and_only_one_is_held(merged, copy_of, monkeypatch):
    run, written, held = copy_of("lora"), [], []

    def watching_save(shard, *args, **kwargs):
        held.append(sum(tensor() is not None for tensor in written))
        written.extend(weakref.ref(tensor) for tensor in shard.values())
        save_file(shard, *args, **kwargs)

    monkeypatch.setattr(weights, "SHARD_BYTES", 60_000)
    monkeypatch.setattr(weights, "save_file", watching_save)
    merge(run.path)
    shards = sorted(run.merged.glob("*.safetensors"))
    assert len(shards) > 3 and held == [0] * len(shards)
    assert all(sum(tensor.nbytes for tensor in load_file(shard).values()) <= 60_000 for shard in shards)
    model = AutoModelForCausalLM.from_pretrained(run.merged)
    assert distance(logits_of(model, tiny_tokenizer()), merged["lora"][1]) < 0.015


@pytest.mark.parametrize("dtype, alpha", [(torch.bfloat16, 0.01), (torch.float16, 0.00125)])
def test_a_16_bit_base_keeps_its_type_and_an_update_smaller_than_its_rounding(tmp_path, chat_file, dtype, alpha):
    base = save_base(tmp_path / "base", dtype)
    run, model, _ = finished_run(tmp_path / "run", base, chat_file, lora_alpha=alpha)
    before, after = (load_file(folder / "model.safetensors") for folder in (base, merge(run.path)))
    layers = {name: layer for name, layer in model.get_base_model().named_modules() if hasattr(layer, "lora_A")}
    update = torch.cat([layer.get_delta_weight("default").detach().flatten() for layer in layers.values()])
    old, new = (torch.cat([file[f"{name}.weight"].flatten() for name in layers]) for file in (before, after))

    def share_kept(merged):
        return ((merged.float() - old.float()) @ update / update.square().sum()).item()

    assert new.dtype == dtype
    assert share_kept((old + update).to(dtype)) < 0.6, "rounding to the nearest loses it"
    assert share_kept(new) == pytest.approx(1, abs=0.05)


def test_fp16_is_used_where_bf16_would_change_the_predictions(tmp_path, chat_file):
    model = tiny_model("gptj", rotary_dim=8)  # Like Pythia's, its logits are all large, and close together.
    model.lm_head.bias.data += 1000
    model.lm_head.weight.data *= 10
    model.save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    run, _, _ = finished_run(tmp_path / "run", tmp_path / "base", chat_file)
    assert AutoModelForCausalLM.from_pretrained(merge(run.path)).dtype == torch.float16


def losing(monkeypatch, fault):
    whole, layers = merging._with_update, {}
    faulty = {
        "all": lambda weight, layer: weight,
        "half of each update": lambda weight, layer: (weight + whole(weight, layer)) / 2,
        "every other layer": lambda w, layer: whole(w, layer) if layers.setdefault(layer, len(layers)) % 2 else w,
    }
    monkeypatch.setattr(merging, "_with_update", faulty[fault])


@pytest.mark.parametrize(
    "case, fault",
    [("lora", "all"), ("lora", "half of each update"), ("lora", "every other layer"), ("qlora", "half of each update")],
)
def test_a_merge_that_lost_its_adapter_is_refused_and_the_earlier_one_stays(copy_of, monkeypatch, case, fault):
    run = copy_of(case)
    before = {path.name: path.read_bytes() for path in run.merged.iterdir()}
    losing(monkeypatch, fault)
    with pytest.raises(RunError, match="was not written: .* the adapter's"):
        merge(run.path)
    assert {path.name: path.read_bytes() for path in run.merged.iterdir()} == before
    assert not list(run.path.glob(".*"))


@pytest.mark.parametrize("rows", ["held out", "none held out", "gone"])
def test_a_small_adapter_merges_and_its_loss_is_noticed(tmp_path, chat_file, monkeypatch, rows):
    base, data = save_base(tmp_path / "base", torch.bfloat16), shutil.copy(chat_file, tmp_path / "chats.jsonl")
    keys = {"eval_size": 0} if rows == "none held out" else {"lora_modules_to_save": ["norm"]}
    run, _, _ = finished_run(tmp_path / "run", base, data, lora_alpha=0.2, **keys)
    if rows == "gone":
        data.unlink()
    assert AutoModelForCausalLM.from_pretrained(merge(run.path)).dtype == torch.bfloat16
    losing(monkeypatch, "all")
    with pytest.raises(RunError, match="lost 100% of the adapter's effect"):
        merge(run.path)


def test_the_check_looks_at_the_answer_however_long_the_prompt():
    ids = list(range(1000))
    (answer,) = sample_answers([{"input_ids": ids, "labels": [-100] * 950 + ids[950:]}], None, 2048)
    assert (answer.ids[answer.sources] + 1).tolist() == ids[950:] and len(answer.ids) < 200


def test_the_loss_of_long_rows_builds_no_whole_logits_and_the_merges_peak_is_reported(tmp_path):
    base, data = save_base(tmp_path / "base", vocab_size=4100), tmp_path / "texts.jsonl"
    data.write_text("".join(json.dumps({"text": f"{n} red cat " * 200}) + "\n" for n in range(4)))
    run, _, _ = finished_run(tmp_path / "run", base, data, max_length=2048, eval_size=1, max_memory_MB=16)
    run.update_metrics({"peak_memory_MB": 1})
    rows = [0]

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.shape[-1:] == (4100,):
                rows.append(result.numel() // 4100)
            return result

    with Watching():
        merge(run.path)
    metrics = run.read_metrics()
    assert len(held_out_rows(run)[0]["input_ids"]) > 600 and max(rows) <= 256
    assert metrics["merged_eval_loss"] == pytest.approx(metrics["eval_loss"], abs=0.01)
    assert metrics["peak_memory_MB"] >= psutil.Process().memory_info().rss / 2**20 - 20
    assert len(list(run.merged.glob("*.safetensors"))) > 1, "a shard is held whole, so it is sized to the budget"


def test_merging_again_keeps_the_users_files_and_drops_old_shards(copy_of):
    run = copy_of("lora")
    before = {path.name for path in run.merged.iterdir()}
    for name in ("model.gguf", "model-00001-of-00002.safetensors"):
        (run.merged / name).write_text("earlier")
    assert {path.name for path in merge(run.path).iterdir()} == before | {"model.gguf"}


def test_the_command_keeps_out_of_a_folder_that_is_in_use(copy_of, capsys):
    run = copy_of("lora")
    shutil.rmtree(run.merged)
    with ExitStack() as held:
        assert run.try_lock(held)
        assert main(["merge", str(run.path)]) == 2
    assert "another merge is using" in capsys.readouterr().err and not run.merged.exists()
    assert main(["merge", str(run.path)]) == 0 and run.merged.exists()


def test_an_adapter_file_that_lacks_a_tensor_is_an_error(copy_of):
    run = copy_of("lora")
    tensors = {name: tensor.clone() for name, tensor in load_file(run.final / "adapter_model.safetensors").items()}
    tensors.popitem()
    save_file(tensors, run.final / "adapter_model.safetensors")
    with pytest.raises(RunError, match="does not load"):
        load_trained(run.path)


@pytest.mark.parametrize("change", ["deleted", "edited"])
def test_merging_needs_no_data_and_reports_no_loss_from_other_data(tmp_path, model_dir, chat_file, change, capsys):
    data = shutil.copy(chat_file, tmp_path / "chats.jsonl")
    run, _, _ = finished_run(tmp_path / "run", model_dir, data)
    data.unlink() if change == "deleted" else data.write_text(chat_file.read_text().replace("cat", "dog"))
    assert merge(run.path).is_dir()
    assert run.read_metrics()["merged_eval_loss"] is None
    assert "not measured" in capsys.readouterr().err


def test_a_fully_trained_model_loads_and_has_nothing_to_merge(tmp_path, model_dir, chat_file):
    run, model, tokenizer = finished_run(tmp_path, model_dir, chat_file, finetune_type="full")
    assert distance(logits_of(*load_trained(run.path)), logits_of(model, tokenizer)) < 1e-5
    with pytest.raises(UserError, match="no adapter to merge"):
        merge(run.path)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_trained_on_a_gpu_merges_into_its_dequantized_base(tmp_path, model_dir, chat_file, bits):
    keys = {"finetune_type": "qlora", "bits": bits, **NEW_TOKEN}
    run, model, tokenizer = finished_run(tmp_path, model_dir, chat_file, bf16=True, use_cpu=False, **keys)
    assert model.device.type == "cuda"
    loaded = AutoModelForCausalLM.from_pretrained(merge(run.path), use_kernels=False, device_map="cuda")
    assert distance(logits_of(loaded, tokenizer), logits_of(model, tokenizer)) < 0.04  # Both sides compute in bf16.
    metrics = run.read_metrics()
    assert metrics["merged_eval_loss"] == pytest.approx(metrics["eval_loss"], abs=0.02)
