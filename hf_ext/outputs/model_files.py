"""Tell a model's own files from whatever else lies in its folder."""

from fnmatch import fnmatch
from pathlib import Path

GGUF = "gguf"  # the folder of a run that `hf-ext export` writes
WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"),
    *("adapter_model.safetensors", "adapter_config.json"),
)
# What is copied from a base. Known by name, since a base's folder may hold any other file of the user's.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "tokenizer.model", "tokenizer.model.v[0-9]"),
    *("spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "tiktoken.model"),
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# A folder that has no listing of its files is known by these names.
MODEL_FILES = (
    *("config.json", "generation_config.json", "prompting.json", "README.md"),
    *(*WEIGHT_FILES, *TOKENIZER_FILES, *PROCESSOR_FILES),
)


def model_files(folder: Path) -> list[Path]:
    """The files that make up a model, and nothing else that may lie beside them."""
    patterns = [*MODEL_FILES, "*.model", "*.spm", "*.tiktoken"]
    if any('"auto_map"' in path.read_text(encoding="utf-8") for path in folder.glob("*config.json")):
        patterns.append("*.py")  # A model or tokenizer that brings its own code.
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if not path.name.startswith(".")})


def holds_weights(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in WEIGHT_FILES)
