"""The table of what fits in docs/distributed.md. To write it again: python -m tests.commands.fits"""

import re
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig

from hf_ext.commands.machine import Machine
from hf_ext.model.build import empty_model
from hf_ext.recipe.load import load_recipe
from tests.runner.forked import flags
from tests.tiny import tiny_tokenizer

PAGE = Path(__file__).parents[2] / "docs" / "distributed.md"
TABLE = re.compile(r"^\| Model \| Tuning .*?\n(?!\|)", re.MULTILINE | re.DOTALL)
# Llama 3.1's.
SHAPES = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}
TUNINGS = {"qlora": "QLoRA", "lora": "LoRA", "full": "Full"}
ENGINES = ({}, {"deepspeed": "zero2"}, {"deepspeed": "zero3"}, {"fsdp": True}, {"deepspeed": "zero3_offload"})
CARDS = {24: 23_000, 80: 80_000}  # MB beside CUDA's and NCCL's own
LONGEST = 2048
HELD_OUT = [{"input_ids": [0] * LONGEST}]
EXAMPLES_PER_STEP = 64


def write_config(name, folder):
    shared = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    AutoConfig.for_model("llama", **SHAPES[name], **shared).save_pretrained(folder)
    return folder


def cell(settings, model, gpus):
    for engine in ENGINES:
        memory = Machine(load_recipe(flags(settings | engine)), gpus).memory(model, LONGEST, HELD_OUT)
        if memory.fits:
            host = f", {memory.host_MB * gpus / 1024:,.0f} GB" * bool(memory.host_MB)
            name = engine.get("deepspeed") or ("fsdp" if engine else "")
            return f"`{name}`{host}" if name else "yes"
    return "no"


def table(folder):
    machines = [(gpus, size) for size in CARDS for gpus in (1, 4, 8)]
    rows = [["Model", "Tuning", *(f"{gpus} × {size} GB" for gpus, size in machines)], ["---"] * (2 + len(machines))]
    (folder / "unread.jsonl").touch()
    for name in SHAPES:
        for tuning, label in TUNINGS.items():
            settings = {"model_name_or_path": write_config(name, folder / name), "dataset": folder / "unread.jsonl"}
            settings |= {"finetune_type": tuning, "examples_per_step": EXAMPLES_PER_STEP}
            model = empty_model(load_recipe(flags(settings)).model, tiny_tokenizer(), torch.bfloat16)
            cells = [cell(settings | {"max_memory_MB": CARDS[size]}, model, gpus) for gpus, size in machines]
            rows.append([name, label, *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        PAGE.write_text(TABLE.sub(table(Path(scratch)), PAGE.read_text(encoding="utf-8")), encoding="utf-8")
