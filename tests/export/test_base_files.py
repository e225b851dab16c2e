"""A model leaves as it came. The base here is spelled as transformers 4 spelled it, and has no spare rows."""

import json
import shutil
import sys
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hf_ext.cli import main
from hf_ext.export.final import export_model
from hf_ext.export.merge import merge
from hf_ext.model.build import load_model
from hf_ext.model.pretrained import load_tokenizer
from hf_ext.outputs.owned import model_files
from hf_ext.outputs.trained import load_trained
from hf_ext.recipe.fields import ModelArguments
from hf_ext.runner.announce import say_result
from tests.export.finished import finished_run, logits_of
from tests.runner import forked
from tests.runner.forked import read
from tests.tiny import CHATML, SHAPE, tiny_model, tiny_tokenizer

TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt"]
SIZE = len(tiny_tokenizer())
# It ends an answer with a token that the base lacks, and writes EOS elsewhere.
TURNS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '<|done|>' if m.role == 'assistant' else eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def write(path, settings):
    path.write_text(json.dumps(settings, indent=1))


def old_base(folder, template=CHATML, **config):
    tiny_model(vocab_size=SIZE, **config).bfloat16().save_pretrained(folder)
    settings = read(folder / "config.json")
    del settings["rope_parameters"], settings["dtype"]
    old = {"rope_theta": 100000, "rope_scaling": None, "torch_dtype": "bfloat16", "transformers_version": "4.42.3"}
    write(folder / "config.json", settings | old | {"pad_token_id": None})
    write(folder / "generation_config.json", {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "top_p": 0.9})
    backend = tiny_tokenizer().backend_tokenizer
    backend.save(str(folder / "tokenizer.json"))
    backend.model.save(str(folder))
    special = {"pad_token": "<|pad|>", "eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]}
    special |= dict.fromkeys(["bos_token", "unk_token"], "<|pad|>")
    write(folder / "special_tokens_map.json", special)
    decoder = {token.pop("id"): token for token in read(folder / "tokenizer.json")["added_tokens"]}
    own = {"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": decoder, "chat_template": template}
    write(folder / "tokenizer_config.json", special | own)
    return folder


def changed_keys(base, folder, name):
    before, after = read(base / name), read(folder / name)
    return {key for key in before | after if before.get(key, ...) != after.get(key, ...)}


def same_bytes(base, folder, names):
    return all((base / name).read_bytes() == (folder / name).read_bytes() for name in names)


def exported(model, tokenizer, folder):
    export_model(model, tokenizer, folder, writes=True)
    return folder


def loaded(base, **options):
    return AutoModelForCausalLM.from_pretrained(base, **options), AutoTokenizer.from_pretrained(base, **options)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = old_base(tmp_path_factory.mktemp("base"))
    for name in ("train.py", "run.json", "notes.txt", "README.md", "classifier.model", "my_config.json"):
        (folder / name).write_text("{}")
    return folder


@pytest.mark.parametrize("kind", ["lora", "qlora"])
def test_merged_has_the_bases_own_files_and_no_others(tmp_path, base, chat_file, kind):
    run, _, _ = finished_run(tmp_path, base, chat_file, finetune_type=kind)
    names = ["config.json", "generation_config.json", *TOKENIZER]
    assert same_bytes(base, merge(run.path), names) and same_bytes(base, run.final, TOKENIZER)
    written = {path.name for path in run.merged.glob("[!.]*")}
    assert written == {*names, "model.safetensors", "README.md"} == {path.name for path in model_files(run.merged)}


@pytest.mark.parametrize("keys", [{}, {"from_scratch": True}])
def test_a_whole_run_changes_only_the_type_in_the_config(tmp_path, base, chat_file, keys):
    settings = {"model_name_or_path": base, "dataset": chat_file, "output_dir": tmp_path, "finetune_type": "full"}
    forked.run(settings | keys | {"max_steps": 1, "eval_size": 0, "save_strategy": "no"}).ok()
    assert changed_keys(base, tmp_path / "final", "config.json") == {"torch_dtype"}
    assert same_bytes(base, tmp_path / "final", TOKENIZER)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "final").dtype == torch.float32


def test_merging_an_adapter_whose_files_are_in_the_new_spelling_gives_the_bases(tmp_path, base, chat_file):
    run, _, tokenizer = finished_run(tmp_path, base, chat_file)
    for name in TOKENIZER:
        (run.final / name).unlink()
    tokenizer.save_pretrained(run.final)
    assert same_bytes(base, merge(run.path), ["config.json", *TOKENIZER])


def test_a_base_in_the_new_spelling_stays_in_it(tmp_path, model_dir, chat_file):
    merged = merge(finished_run(tmp_path, model_dir, chat_file)[0].path)
    assert same_bytes(model_dir, merged, ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
    assert changed_keys(model_dir, merged, "config.json") == {"dtype"}


@pytest.fixture(scope="module")
def retemplated(tmp_path_factory, chat_file):
    home = tmp_path_factory.mktemp("retemplated")
    base = old_base(home / "base")
    (base / "chat_template.jinja").write_text(CHATML)
    write(base / "chat_template.json", {"chat_template": CHATML})
    (home / "turns.jinja").write_text(TURNS)
    keys = {"chat_template": str(home / "turns.jinja"), "added_tokens": ["<note>"]}
    run, _, tokenizer = finished_run(home / "run", base, chat_file, **keys)
    merge(run.path)
    return base, run, tokenizer


@pytest.mark.parametrize("which", ["final", "merged"])
def test_every_file_agrees_on_new_tokens_the_template_and_the_end_of_a_turn(retemplated, which):
    base, run, trained = retemplated
    folder, new = getattr(run, which), {"<note>": SIZE, "<|done|>": SIZE + 1}
    config = read(folder / "tokenizer_config.json")
    assert read(folder / "added_tokens.json") == new
    assert {token["content"]: token["id"] for token in read(folder / "tokenizer.json")["added_tokens"][3:]} == new
    assert {token["content"]: int(i) for i, token in list(config["added_tokens_decoder"].items())[3:]} == new
    assert config["eos_token"] == read(folder / "special_tokens_map.json")["eos_token"] == "<|done|>"
    assert read(folder / "generation_config.json")["eos_token_id"] == [SIZE + 1, 2]
    assert config["chat_template"] == (folder / "chat_template.jinja").read_text()
    assert not (folder / "chat_template.json").exists() and same_bytes(base, folder, ["vocab.json", "merges.txt"])
    chat = [{"role": "user", "content": "red <note>"}, {"role": "assistant", "content": "cat"}]
    assert AutoTokenizer.from_pretrained(folder).apply_chat_template(chat) == trained.apply_chat_template(chat)
    if which == "merged":
        assert changed_keys(base, folder, "config.json") == {"vocab_size", "eos_token_id"}
        assert read(folder / "config.json")["eos_token_id"] == SIZE + 1


def test_the_printed_line_loads_a_model_that_stops_at_the_end_of_a_turn(retemplated, capsys, monkeypatch):
    run = retemplated[1]
    monkeypatch.setattr(run, "read_metrics", dict)
    say_result(SimpleNamespace(model=SimpleNamespace(finetune_type="lora")), run, [])
    model = eval(capsys.readouterr().err.partition("Load it")[2].strip(), {"peft": peft, "transformers": transformers})
    prompt = torch.tensor([[5, 6]])
    output = model.generate(input_ids=prompt, max_new_tokens=5, sequence_bias=[[[SIZE + 1], 100.0]])
    assert output.tolist() == [[5, 6, SIZE + 1]]


@pytest.mark.parametrize("lacking", ["tokenizer.json", "tokenizer_config.json"])
def test_an_adapters_tokenizer_loads_whichever_files_the_base_had(tmp_path, chat_file, lacking):
    base = tmp_path / "base"
    tiny_model("gpt2", vocab_size=SIZE + 1).save_pretrained(base)
    old = old_base(tmp_path / "old")
    for name in set(TOKENIZER) - {lacking}:
        shutil.copy(old / name, base)
    run, _, trained = finished_run(tmp_path / "run", base, chat_file, added_tokens=["<note>"])
    tokenizer = AutoTokenizer.from_pretrained(run.final)
    assert tokenizer.get_vocab() == trained.get_vocab() and same_bytes(base, run.final, ["vocab.json", "merges.txt"])
    assert read(run.final / "tokenizer_config.json")["tokenizer_class"] == "GPT2Tokenizer"


def test_a_tokenizer_from_elsewhere_brings_its_own_files_and_is_not_needed_to_merge(tmp_path, model_dir, chat_file):
    other = old_base(tmp_path / "other")
    (other / "tokenizer.model").write_bytes(b"pieces")
    run, _, _ = finished_run(tmp_path / "run", model_dir, chat_file, tokenizer_name_or_path=str(other))
    kept = other.rename(tmp_path / "moved")
    assert same_bytes(kept, merge(run.path), [*TOKENIZER, "tokenizer.model"])


def test_no_local_path_is_copied(tmp_path):
    base = old_base(tmp_path / "base")
    write(base / "config.json", read(base / "config.json") | {"_name_or_path": str(tmp_path)})
    paths = dict.fromkeys(["name_or_path", "special_tokens_map_file", "tokenizer_file"], str(tmp_path))
    write(base / "tokenizer_config.json", read(base / "tokenizer_config.json") | paths)
    folder = exported(*loaded(base), tmp_path / "out")
    assert not [path for path in folder.iterdir() if str(tmp_path).encode() in path.read_bytes()]


def test_what_a_script_changed_in_memory_survives_in_the_old_spelling(tmp_path, base):
    model, tokenizer = loaded(base)
    model.config.rope_parameters = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}
    model.config.max_position_embeddings, model.generation_config.top_p = 4096, None
    model.generation_config.temperature = 0.5
    tokenizer.padding_side, tokenizer.pad_token = "left", "<|im_end|>"
    tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"]})
    folder = exported(model, tokenizer, tmp_path / "out")
    config, (again, tokens) = read(folder / "config.json"), loaded(folder)
    assert (config["rope_theta"], config["rope_scaling"]["factor"], config["max_position_embeddings"]) == (5e5, 2, 4096)
    assert again.config.rope_parameters == model.config.rope_parameters
    assert (again.generation_config.top_p, again.generation_config.temperature) == (None, 0.5)
    assert (tokens.padding_side, tokens.pad_token_id, tokens.encode("<tool>")) == ("left", 2, [SIZE])
    assert same_bytes(base, folder, ["vocab.json"]) and "extra_special_tokens" not in read(folder / TOKENIZER[1])


def test_files_that_no_longer_describe_the_tokenizer_are_not_copied(tmp_path, base):
    tokenizer = AutoTokenizer.from_pretrained(base, add_prefix_space=True)
    folder = exported(tiny_model(rope_theta=123.0), tokenizer, tmp_path / "out")
    assert AutoTokenizer.from_pretrained(folder).encode("red") == tokenizer.encode("red")
    config = read(folder / "tokenizer_config.json")
    assert config["chat_template"] == CHATML and config["additional_special_tokens"] == ["<|im_start|>"]
    assert "extra_special_tokens" not in config and read(folder / "config.json")["rope_theta"] == 123


def test_remote_code_comes_along_and_the_users_scripts_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    base = old_base(tmp_path / "base")
    code = {
        "own_base": "from transformers import LlamaForCausalLM, LlamaModel",
        "own_model": "from .own_base import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass",
        "own_body": "from .own_base import LlamaModel\nclass Body(LlamaModel): pass",
        "train": "",
    }
    for name, text in code.items():
        (base / f"{name}.py").write_text(text)
    classes = {"AutoModelForCausalLM": "own_model.Own", "AutoModel": "own_body.Body"}
    write(base / "config.json", read(base / "config.json") | {"auto_map": classes, "architectures": ["Own"]})
    monkeypatch.setattr("sys.path", [*sys.path])
    mapping = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    monkeypatch.setattr(mapping, "_extra_content", dict(mapping._extra_content))
    folder = exported(*loaded(base, trust_remote_code=True), tmp_path / "out")
    assert {path.stem for path in model_files(folder) if path.suffix == ".py"} == code.keys() - {"train"}
    assert same_bytes(base, folder, ["config.json"])


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_vision_language_base_keeps_its_processor_and_its_config(tmp_path, chat_file, kind):
    text = SHAPE | {"vocab_size": SIZE, "num_key_value_heads": 2, "head_dim": 16}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "qwen3_5":
        text |= {"layer_types": ["full_attention"] * 2}
        vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
    base, config = tmp_path / "base", AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(base)
    tiny_tokenizer().save_pretrained(base)
    processor = ["preprocessor_config.json", "processor_config.json"]
    for name in processor:
        write(base / name, {"processor_class": "Any"})
    run, model, tokenizer = finished_run(tmp_path / "run", base, chat_file, added_tokens=["<note>"])
    merged = AutoModelForCausalLM.from_pretrained(merge(run.path), dtype=torch.float32)
    torch.testing.assert_close(logits_of(merged, tokenizer), logits_of(model, tokenizer), atol=0.03, rtol=0)
    assert same_bytes(base, run.merged, processor)
    assert changed_keys(base, run.merged, "config.json") <= {"dtype", "text_config", "vision_config"}


BOTH = {"lora_modules_to_save": ["embed_tokens", "lm_head"]}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("keys", [{}, BOTH, BOTH | {"finetune_type": "qlora"}], ids=["rows", "tables", "qlora"])
def test_a_grown_vocabulary_loads_everywhere(tmp_path, chat_file, tied, keys):
    base = old_base(tmp_path / "base", tie_word_embeddings=tied)
    run, model, tokenizer = finished_run(tmp_path / "run", base, chat_file, added_tokens=["<note>"], **keys)
    expected = logits_of(model, tokenizer)
    torch.testing.assert_close(logits_of(*load_trained(run.path)), expected)
    merged = AutoModelForCausalLM.from_pretrained(merge(run.path), dtype=torch.float32)
    torch.testing.assert_close(logits_of(merged, tokenizer), expected, atol=0.03, rtol=0)
    if "finetune_type" in keys:
        assert (
            main(["eval", str(run.path)])
            == main(["chat", str(run.path), "--prompt", "<note>", "--max_new_tokens", "2"])
            == 0
        )
        return
    stock = peft.AutoPeftModelForCausalLM.from_pretrained(run.final, dtype=torch.float32)
    torch.testing.assert_close(logits_of(stock, tokenizer), expected)
    onward = ModelArguments(model_name_or_path=str(base), adapter_name_or_path=str(run.final), finetune_type="lora")
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    torch.testing.assert_close(logits_of(load_model(onward, load_tokenizer(onward), args).eval(), tokenizer), expected)
