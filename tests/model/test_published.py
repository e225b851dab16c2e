"""Each family trains on text and leaves in its published class with all its tensors, as docs/models.md says.

`python -m tests.model.test_published` writes that page's table.
"""

import json
import re
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file

from hf_ext.export.merge import merge
from hf_ext.outputs.folder import OutputFolder
from tests.commands.runs import train
from tests.export.finished import disturb, finished_run, logits_of
from tests.families import FAMILIES, family
from tests.runner.forked import read
from tests.runner.forked import run as launch
from tests.tiny import tiny_chats, tiny_tokenizer

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
HEAD = "| Family | Step | LoRA | QLoRA | Merge |\n|---|---|---|---|---|\n"
TOWER = re.compile("vision|visual|audio|projector|connector")
ROUTER = re.compile(r"\.(gate|router)\.")
KINDS = {
    "attention": r"attn\.|mixer\.q_",
    "mixers": r"linear_attn\.|in_proj",
    "MLP": r"(up_proj|w1|input_linear)\.lora",
}
KINDS |= {"experts": r"experts\.lora"}


def published(name, folder):
    """In bf16, with a processor and a tensor that the class does not load."""
    # Some scales start at zero, and would keep the gradient from a layer.
    disturb(family(name), 0.01).to(torch.bfloat16).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.randn(4, 4)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "processor_config.json").write_text('{"processor_class": "Any"}')
    return folder


def stock(folder, base):
    kind = getattr(transformers, read(base / "config.json")["architectures"][0])
    model, found = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, use_kernels=False)
    assert not found["missing_keys"]
    return model


def assert_whole(folder, base):
    before, after = (load_file(each / "model.safetensors") for each in (base, folder))
    assert after.keys() == before.keys()
    changed = {name for name in before if not torch.equal(before[name].float(), after[name].float())}
    assert changed and not [name for name in changed if TOWER.search(name) or name.startswith("mtp")]
    assert read(folder / "config.json")["architectures"] == read(base / "config.json")["architectures"]
    assert (folder / "processor_config.json").read_bytes() == (base / "processor_config.json").read_bytes()


def row_of(name, folder):
    """The family's line of the table, once all that it says has been seen."""
    base, chats, tokenizer = published(name, folder / "base"), folder / "chats.jsonl", tiny_tokenizer()
    chats.write_text("".join(json.dumps(row) + "\n" for row in tiny_chats(3)))
    data = {"dataset": chats, "eval_size": 0, "max_steps": 1, "warmup_steps": 0, "save_strategy": "no"}
    run = OutputFolder(train(folder / "lora", model_name_or_path=base, learning_rate=1e-2, merge=True, **data))
    adapter = {key: each for key, each in load_file(run.final / "adapter_model.safetensors").items() if "lora_B" in key}
    assert [key for key in adapter if not adapter[key].any() or TOWER.search(key) or ROUTER.search(key)] == []
    assert_whole(run.merged, base)
    before = stock(base, base)
    untuned, merged = logits_of(before, tokenizer), logits_of(stock(run.merged, base), tokenizer)
    adapted = AutoPeftModelForCausalLM.from_pretrained(run.final, dtype=torch.float32, use_kernels=False)
    assert type(adapted.get_base_model()) is type(before)
    tuned = logits_of(PeftModel.from_pretrained(before, run.final), tokenizer)
    torch.testing.assert_close(logits_of(adapted, tokenizer), tuned)
    assert (merged - tuned).abs().median() < 0.1 * (tuned - untuned).abs().median()

    quantized, model, _ = finished_run(folder / "qlora", base, chats, finetune_type="qlora", eval_size=0)
    ids = torch.tensor([[1, 40, 41, 42, 2]])
    model.train()(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    packed = [key for key, weight in model.named_parameters() if not weight.is_floating_point()]
    assert_whole(merge(quantized.path), base)
    assert_whole(finished_run(folder / "full", base, chats, finetune_type="full", eval_size=0)[0].final, base)

    parts = [kind for kind, pattern in KINDS.items() if any(re.search(pattern, key) for key in adapter)]
    left = "experts" in parts and not any(re.search(r"\.experts\.", key) for key in packed)
    assert packed
    step = "stock" if run.read_run().stock_reason else "fast"
    return f"| {name} | {step} | {', '.join(parts)} | {'but for the experts' if left else 'yes'} | whole |\n"


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_does_what_the_table_says(name, tmp_path):
    assert row_of(name, tmp_path) in PAGE.read_text()


def test_a_wrapper_that_is_tuned_in_full_under_zero3_keeps_its_names_and_its_tower(tmp_path, chat_file):
    base = published("Gemma 4 MoE", tmp_path / "base")
    keys = {"finetune_type": "full", "deepspeed": "zero3", "bf16": False, "max_steps": 2, "weight_decay": 0.1}
    launch(
        {"model_name_or_path": base, "dataset": chat_file, "output_dir": tmp_path / "out", "eval_size": 0, **keys},
        ranks=2,
    ).ok()
    assert_whole(tmp_path / "out/final", base)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = [row_of(name, Path(scratch, str(number))) for number, name in enumerate(FAMILIES)]
    PAGE.write_text(re.sub(rf"{re.escape(HEAD)}(\|.*\n)*", HEAD + "".join(rows), PAGE.read_text()))
