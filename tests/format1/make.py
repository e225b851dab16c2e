"""Make the folders in `stored/`. They stand for what users have on disk, so only commit 646ff43 may write them.

From a checkout of that commit: `PYTHONPATH=. python PATH/TO/make.py PATH/TO/stored`. Each run in `expected/` is that
commit's own resumption of the one in `interrupted/`.
"""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from hf_ext.recipe import values
from tests.runner.faults import Signal
from tests.runner.forked import run
from tests.tiny import SHAPE, tiny_chats, tiny_model, tiny_tokenizer

TEXT = SHAPE | {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
TEXT |= {"head_dim": 8, "vocab_size": len(tiny_tokenizer()), "tie_word_embeddings": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
RECURRENT |= {"linear_value_head_dim": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
SIGLIP = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP |= {"image_size": 8, "patch_size": 4}
QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 16}

COMMON = {"dataset": "chats.jsonl", "eval_size": 4, "examples_per_step": 4, "max_steps": 8, "learning_rate": 3e-3}
COMMON |= {"bf16": False, "use_cpu": True, "save_total_limit": 1, "logging_steps": 1}
LORA = {"model_name_or_path": "bases/dense", "lora_r": 4}
FULL = {"model_name_or_path": "bases/dense", "finetune_type": "full"}
RUNS = {
    "finished": {"lora": LORA | {"merge": True}, "qlora": LORA | {"finetune_type": "qlora"}, "full": FULL},
    "interrupted": {
        "lora": LORA,
        "full": FULL,
        "stream": LORA | {"streaming": True},
        **{name: LORA | {"model_name_or_path": f"bases/{name}"} for name in ("experts", "gemma3", "qwen3_5")},
    },
}


def wrapper(model_type, **parts):
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, tie_word_embeddings=True, **parts))


def of_no_machine():
    """Paths stay relative, and TensorBoard's files are named for no host."""
    values.locate = lambda text, *context: text if os.path.exists(text) else None
    socket.gethostname = lambda: "host"


def main():
    bases = {
        "dense": tiny_model(**TEXT),
        "experts": tiny_model("qwen3_moe", **TEXT, **EXPERTS),
        "gemma3": wrapper("gemma3", text_config=TEXT, vision_config=SIGLIP, mm_tokens_per_image=4),
        "qwen3_5": wrapper("qwen3_5", text_config=TEXT | RECURRENT, vision_config=QWEN_TOWER),
    }
    for name, model in bases.items():
        model.save_pretrained(f"bases/{name}")
        tiny_tokenizer().save_pretrained(f"bases/{name}")
    Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny_chats(24)))
    Path("recipes").mkdir()
    for state, runs in RUNS.items():
        for name, settings in runs.items():
            recipe, folder = Path(f"recipes/{state}_{name}.json"), f"{state}/{name}"
            recipe.write_text(json.dumps(COMMON | settings, indent=2) + "\n")
            stop = [Signal(step=3)] if state == "interrupted" else []
            result = run({"output_dir": folder}, of_no_machine, *stop, recipe=str(recipe))
            assert result.status == (143 if stop else 0), result.output
            if stop:
                run({"output_dir": shutil.copytree(folder, "resumed")}, of_no_machine, recipe=str(recipe)).ok()
                (weights,) = Path("resumed/final").glob("*.safetensors")
                os.renames(weights, f"expected/{name}/{weights.name}")
                shutil.rmtree("resumed")


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.getcwd()
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    main()
