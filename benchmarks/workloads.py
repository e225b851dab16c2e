"""What the speed benchmark trains, and the settings tried for each side."""

import json
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

SMOL, SMOL_CHAT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
# As a side's max_memory_MB: the smallest peak of the peers that ran before it.
PEERS_LEAST = -1

# Models built from a config, with random weights.
_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_PYTHIA = {"model_type": "gpt_neox", "vocab_size": 50304, "rotary_pct": 0.25}
_SMALL = {
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "hidden_size": 768,
    "head_dim": 128,
    "num_key_value_heads": 2,
}
SHAPES = {
    "alibi": {"model_type": "bloom", "vocab_size": 49152, "hidden_size": 768, "n_layer": 12, "n_head": 12},
    "hybrid-9b": {"model_type": "qwen3_5_text"},
    "mixture-30b": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "output_router_logits": True},
    "hybrid": _SMALL
    | {"model_type": "qwen3_5_text", "num_hidden_layers": 20, "intermediate_size": 2304, "num_attention_heads": 6}
    | {"linear_num_key_heads": 6, "linear_num_value_heads": 12},
    "mixture": _SMALL
    | {"model_type": "qwen3_moe", "num_hidden_layers": 16, "num_attention_heads": 12}
    | {"num_experts": 32, "moe_intermediate_size": 288, "num_experts_per_tok": 4, "output_router_logits": True},
    "llama-8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "llama-1b": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "wide-vocabulary": _LLAMA
    | {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "vocab_size": 151936},
    "pythia-160m": _PYTHIA
    | {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12},
    "pythia-70m": _PYTHIA
    | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 8},
}


@dataclass(frozen=True)
class Side:
    """A library and its settings. Those left at None are the recipe's batch shape and the library's default."""

    library: str  # hf_ext, trl or unsloth
    batch: int | None = None  # with this set, a step's examples also come sorted by length, to spare padding
    checkpointing: bool | None = None
    extra: str = ""  # recipe, liger, compile, padding_free, or "without" a field of hf_ext's plan
    max_memory_MB: int | None = None

    @property
    def hand_tuned(self):
        return self.batch is not None or self.checkpointing is not None

    def __str__(self):
        details = [
            self.extra,
            f"batch {self.batch}" if self.batch else "",
            "no checkpointing" if self.checkpointing is False else "",
            f"{self.max_memory_MB} MB" if self.max_memory_MB else "",
        ]
        return ", ".join(filter(None, [self.library, *details]))


@dataclass(frozen=True)
class Workload:
    model: str
    method: str  # full, lora, qlora, dora or int8
    data: str
    batch: int
    accumulation: int
    peers: list[Side] = field(default_factory=list)
    warm_up: int = 1  # steps
    timed: int = 3
    neftune: float | None = None


_CPU_PEERS = [Side("trl", 1, False), Side("unsloth", 1, False), Side("unsloth", 2, False)]
_SHORT_ROW_PEERS = [*_CPU_PEERS, Side("trl", 4, False, "padding_free")]
# Each pass reads all experts' weights, so larger batches pay.
_MIXTURE_PEERS = [Side("trl", 8, False, "padding_free"), Side("unsloth", 4, False), Side("unsloth", 8, False)]
_RECIPE = Side("hf_ext", extra="recipe")


def _gpu_peers(tuned_batch, extras):
    as_recipe = [Side("trl"), *(Side("trl", extra=extra) for extra in extras), Side("unsloth")]
    return [*as_recipe, *(Side("trl", tuned_batch, False, e) for e in extras), Side("unsloth", tuned_batch, False)]


_CAPPED = [Side("hf_ext", max_memory_MB=size) for size in (10_000, PEERS_LEAST)]

CPU = {
    "lora": Workload(SMOL, "lora", "alpaca", 8, 2, _SHORT_ROW_PEERS),
    "qlora": Workload(SMOL_CHAT, "qlora", "glaive", 4, 2, _CPU_PEERS),
    "full": Workload(SMOL, "full", "alpaca", 8, 2, _SHORT_ROW_PEERS),
    "pretrain": Workload("pythia-70m", "full", "c4", 4, 2, _CPU_PEERS),
    "prefix": Workload(SMOL_CHAT, "lora", "system_prompt", 4, 2, _CPU_PEERS, timed=2),
    "hybrid": Workload("hybrid", "lora", "alpaca", 8, 2, [_RECIPE, *_CPU_PEERS, Side("unsloth", 4, False)], timed=2),
    "mixture": Workload("mixture", "lora", "alpaca", 8, 2, [_RECIPE, *_MIXTURE_PEERS], timed=2),
}
# Cases that the step was not tuned on. They run only when named.
CPU_EXTRAS = {
    "dora": Workload(SMOL, "dora", "alpaca", 4, 1, _CPU_PEERS[:1], timed=2),
    "int8": Workload(SMOL, "int8", "alpaca", 2, 1, _CPU_PEERS[:1], timed=1),
    "long-rows": Workload(SMOL, "lora", "c4_4096", 1, 1, _CPU_PEERS[:1], timed=1),
    "stock-step": Workload("alibi", "lora", "alpaca", 8, 1, _CPU_PEERS[:1], timed=2),
    "vocabulary": Workload("wide-vocabulary", "lora", "alpaca", 4, 1, _CPU_PEERS[:1], timed=2),
}
GPU = {
    "qlora-2x4": Workload("llama-8b", "qlora", "alpaca", 2, 4, _gpu_peers(8, ["liger"]), warm_up=2, timed=6),
    "qlora-16x8": Workload("llama-8b", "qlora", "alpaca", 16, 8, _gpu_peers(8, ["liger"]), timed=2),
    "prefix": Workload("llama-8b", "lora", "system_prompt", 4, 4, _gpu_peers(4, ["liger"]), timed=2),
    "full": Workload("llama-1b", "full", "alpaca", 16, 8, _gpu_peers(32, ["liger", "compile"]), neftune=5.0),
    "pretrain": Workload("pythia-160m", "full", "c4_2048", 8, 8, _gpu_peers(32, ["compile"])),
    "qlora-2048": Workload("llama-8b", "qlora", "c4_2048", 1, 4, [Side("unsloth"), *_CAPPED], timed=2),
    "hybrid": Workload("hybrid-9b", "lora", "alpaca", 8, 4, _gpu_peers(8, ["liger"])[-2:], timed=2),
    "mixture": Workload("mixture-30b", "qlora", "alpaca", 8, 4, [_RECIPE, Side("unsloth", 8)], timed=2),
}


def examples(kind, folder: Path, tokenizer, count):
    """`count` rows of input_ids and labels, going round the file. Chats and documents are cut at 2,048 tokens."""

    def read(name):
        text = (folder / name).read_text(encoding="utf-8")
        return json.loads(text) if name.endswith(".json") else [json.loads(line) for line in text.splitlines()]

    def row(*pieces):
        """Each piece is some text and whether it is trained."""
        encoded = [(tokenizer.encode(text, add_special_tokens=False), trained) for text, trained in pieces]
        ids = [token for tokens, _ in encoded for token in tokens]
        labels = [token if trained else -100 for tokens, trained in encoded for token in tokens]
        return {"input_ids": ids[:2048], "labels": labels[:2048]}

    def chat(*turns):
        pieces = [
            ((f"<|im_start|>{r}\n", False), (f"{t}<|im_end|>", r == "assistant"), ("\n", False)) for r, t in turns
        ]
        return row(*(piece for turn in pieces for piece in turn))

    def alpaca(r):
        task = (
            "Below is an instruction that describes a task. Write a response that appropriately completes the request."
        )
        given = f"### Input:\n{r['input']}\n\n" if r["input"] else ""
        prompt = f"{task}\n\n### Instruction:\n{r['instruction']}\n\n{given}### Response:"
        return row((prompt, False), (r["output"] + tokenizer.eos_token, True))

    def glaive(r):
        roles = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
        turns = [(roles[turn["from"]], turn["value"]) for turn in r["conversations"]]
        return chat(("system", f"You may call these tools: {r['tools']}"), *turns)

    if kind == "alpaca":
        rows = map(alpaca, read("alpaca_en_demo.json"))
    elif kind == "glaive":
        rows = map(glaive, read("glaive_toolcall_en_demo.json"))
    elif kind == "system_prompt":
        # An agent's prompt: about 800 tokens of tool schemas ahead of every question.
        schemas = " ".join(dict.fromkeys(r["tools"] for r in read("glaive_toolcall_en_demo.json")))
        system = ("system", tokenizer.decode(tokenizer.encode(schemas[:8000])[:800]))
        rows = (chat(system, ("user", r["question"]), ("assistant", r["answer"])) for r in read("gsm8k_train.jsonl"))
    elif kind == "c4":
        rows = (row((r["text"] + tokenizer.eos_token, True)) for r in read("c4_demo.jsonl"))
    else:
        ids = [t for r in read("c4_demo.jsonl") for t in tokenizer.encode(r["text"] + tokenizer.eos_token)]
        size = int(kind.removeprefix("c4_"))
        windows = [ids[start : start + size] for start in range(0, len(ids) - size + 1, size)]
        rows = ({"input_ids": window, "labels": window} for window in windows)
    return list(islice(cycle(rows), count))
